"""The `VecEnv` that scripts written for Stable-Baselines3 expect, and a model's names for it. It needs no SB3."""
