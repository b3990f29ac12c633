"""What people look at, as code."""
