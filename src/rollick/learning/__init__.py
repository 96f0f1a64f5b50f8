"""What an algorithm is made of, apart from any engine: settings, batch sources, losses, and the learner's state."""
