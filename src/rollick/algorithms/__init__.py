"""Each algorithm's settings and losses, and the bases that an algorithm of the user's builds on."""
