"""What is added to pods that opt in."""
