"""Decisions, as pure functions of the SLO, observations, saved state and the time."""
