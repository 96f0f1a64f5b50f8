"""All that exists for Stable-Baselines3's scripts, callbacks and files. None of it imports that library."""
