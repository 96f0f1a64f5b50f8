"""Playing whole episodes and matches to score an agent, and the callbacks that do so during training."""
