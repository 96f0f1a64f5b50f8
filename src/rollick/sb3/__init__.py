"""What scripts that were written for Stable-Baselines3 expect. Nothing here needs that package."""
