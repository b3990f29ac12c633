"""The control loop and the targets that it drives."""
