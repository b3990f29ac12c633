apiVersion: phasetune.io/v1alpha1
kind: InferenceSLO
metadata: {name: chat}
spec:
  objectives:
    ttft: {p95: 1.5s}
    tpot: {p95: 60ms}
    itl: {p99: 80ms}
  gpus: {max: 16, pricePerHour: 2.50}
