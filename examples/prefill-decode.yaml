# yaml-language-server: $schema=inferenceslo.schema.json
# The two pools also need a router that pairs them, such as vllm-router or llm-d's.
apiVersion: phasetune.io/v1alpha1
kind: InferenceSLO
metadata: {name: chat}
spec:
  objectives:
    ttft: {p95: 2s}
    itl: {p99: 40ms}
  gpus: {max: 16}
  pools:
    - role: prefill
      targetRef: {kind: Deployment, name: vllm-prefill}
    - role: decode
      targetRef: {kind: Deployment, name: vllm-decode}
      replicas: {min: 2}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm-prefill}
spec:
  selector:
    matchLabels: {app: vllm-prefill}
  template:
    metadata:
      labels: {app: vllm-prefill, phasetune.io/level: live}
    spec:
      terminationGracePeriodSeconds: 150
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          args:
            - Qwen/Qwen3-8B
            - --shutdown-timeout=120
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_both"}'
          env:
            - {name: VLLM_NIXL_SIDE_CHANNEL_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          readinessProbe: {httpGet: {path: /health, port: 8000}}
          lifecycle: {preStop: {sleep: {seconds: 15}}}
          resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm-decode}
spec:
  selector:
    matchLabels: {app: vllm-decode}
  template:
    metadata:
      labels: {app: vllm-decode, phasetune.io/level: live}
    spec:
      terminationGracePeriodSeconds: 150
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          args:
            - Qwen/Qwen3-8B
            - --shutdown-timeout=120
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_both"}'
          env:
            - {name: VLLM_NIXL_SIDE_CHANNEL_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          readinessProbe: {httpGet: {path: /health, port: 8000}}
          lifecycle: {preStop: {sleep: {seconds: 15}}}
          resources: {limits: {nvidia.com/gpu: 1}}
