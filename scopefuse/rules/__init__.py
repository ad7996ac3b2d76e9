"""Declarative fusions: rule files and `--wrap`."""
