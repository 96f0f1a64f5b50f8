"""The sampler: bounds, actors, the worker, and the backends that run it."""
