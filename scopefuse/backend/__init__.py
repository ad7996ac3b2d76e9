"""Targets, and the lowering of fused nodes to them."""
