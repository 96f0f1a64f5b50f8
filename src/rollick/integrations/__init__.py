"""Bridges to other libraries, and the work behind the commands. Only the names in a module's `__all__` are public."""
