"""Bridges to other libraries. Only the names in a module's `__all__` are public."""

from rollick.integrations import aliases

__path__.extend(aliases.__path__)
