"""The commands. Heavy imports stay inside each, so that help answers at once."""
