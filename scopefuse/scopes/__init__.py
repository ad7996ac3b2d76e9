"""The scope tree, and patterns that select from it."""
