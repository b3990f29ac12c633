"""Measurements behind the figures in the docs. They time things, so CI does not run them."""
