"""Simplifications of a lowered graph."""
