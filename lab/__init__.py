"""Emulated fleets and load replay."""
