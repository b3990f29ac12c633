"""What a step costs: from evidence of an engine, or from a model and a GPU."""
