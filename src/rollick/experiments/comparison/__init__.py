"""Training several entrants on several seeds, and reporting how they compare."""
