"""The one loop, and all that surrounds it: agents, callbacks, logs, evaluation, files and self-play."""
