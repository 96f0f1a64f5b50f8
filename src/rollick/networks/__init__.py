"""Torch modules: inputs, encoders, memory and heads, and the policies that compose them."""
