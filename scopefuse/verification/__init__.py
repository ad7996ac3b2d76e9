"""Numerical verification of results and lowerings."""
