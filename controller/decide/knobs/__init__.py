"""The token budget and the batch cap: studies find better ones, and a trial confirms them."""
