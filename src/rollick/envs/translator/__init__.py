"""Turns plain Python, and the objects that it works on, into machine code. `fleet.py` is the way in."""
