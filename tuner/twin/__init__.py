"""A step-by-step model of vLLM's scheduler."""
