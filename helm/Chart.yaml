apiVersion: v2
name: phasetune
description: Phase-level latency telemetry and SLO-driven autotuning for vLLM
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
