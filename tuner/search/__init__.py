"""The best setting on the twin, and plans made of it."""
