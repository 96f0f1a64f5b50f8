"""Compiled code. Kernels neither allocate nor check bounds: their callers own and validate every array."""
