"""Opening a model, editing it with checks, and saving it."""
