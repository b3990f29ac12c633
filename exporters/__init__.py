"""The sidecar: engine telemetry in, phase percentiles out."""
