"""Drivers that step Gymnasium, batched and PettingZoo environments, and write their streams into tables."""
