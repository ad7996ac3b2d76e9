"""The neutral ops, one module per family."""
