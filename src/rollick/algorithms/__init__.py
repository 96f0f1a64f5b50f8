"""Each algorithm's settings and torch loss, with the call of its fused update beside them."""
