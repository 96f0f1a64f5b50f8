"""The places where a sampler's workers run: this thread, other threads, processes, or Ray."""
