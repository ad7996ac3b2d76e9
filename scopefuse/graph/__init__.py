"""The neutral graph."""
