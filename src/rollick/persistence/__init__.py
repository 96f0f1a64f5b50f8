"""Saved agents, and folders of checkpoints."""
