"""The one record of experience, and pure functions over it."""
