"""What runs inside vLLM. Imports only the standard library and vLLM."""
