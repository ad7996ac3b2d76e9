"""What ops mean: shapes, NumPy evaluation, and probing."""
