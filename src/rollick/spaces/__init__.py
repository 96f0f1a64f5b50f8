"""Gymnasium spaces to typed columns and back."""
