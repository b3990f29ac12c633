"""Real components and played telemetry, for the tests and benchmarks of a checkout."""
