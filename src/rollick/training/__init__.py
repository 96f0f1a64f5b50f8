"""The model's methods, and one call of `learn`: its players, its loop, its callbacks and its checkpoints."""
