# yaml-language-server: $schema=inferenceslo.schema.json
apiVersion: phasetune.io/v1alpha1
kind: InferenceSLO
metadata: {name: chat}
spec:
  objectives:
    ttft: {p95: 1.5s}
    tpot: {p95: 60ms}
    itl: {p99: 80ms}
  mode: Recommend
  gpus: {max: 16, pricePerHour: 2.50}
  pools:
    - targetRef: {kind: Deployment, name: vllm}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm}
spec:
  # No `replicas`: whoever applies this file would keep putting it back.
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm, phasetune.io/level: live}
    spec:
      terminationGracePeriodSeconds: 150
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          args: [Qwen/Qwen3-8B, --shutdown-timeout=120]
          readinessProbe: {httpGet: {path: /health, port: 8000}}
          # Time for routers to drop the pod, before vLLM starts to refuse requests.
          lifecycle: {preStop: {sleep: {seconds: 15}}}
          resources: {limits: {nvidia.com/gpu: 1}}
