"""What a pod spec says of the vLLM in it."""
