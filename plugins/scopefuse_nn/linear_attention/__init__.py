"""The layers of linear attention models: the recurrence, and the causal convolution that precedes it."""
