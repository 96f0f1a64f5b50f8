"""Whatever the user brings, adapted to streams."""
