"""The file format of agents and checkpoints."""
