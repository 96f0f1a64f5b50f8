"""Modules that live elsewhere, and that programs may import from `rollick.integrations` too."""
