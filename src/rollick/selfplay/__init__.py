"""The players of a game that don't learn: frozen agents, functions, and past versions of a learner."""
