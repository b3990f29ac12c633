"""What happened: the verdict, the diagnosis and what it cost. Pure."""
