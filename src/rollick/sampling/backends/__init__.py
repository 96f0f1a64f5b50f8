"""The places where a sampler's workers run: this thread, other threads, processes, or Ray.

`base.py` has the interface, and says how to add a backend.
"""
