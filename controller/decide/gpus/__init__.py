"""Who gets scarce GPUs: the pools of one SLO, and the SLOs of one budget."""
