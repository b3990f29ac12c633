apiVersion: phasetune.io/v1alpha1
kind: InferenceSLO
metadata: {name: behind-llm-d}
spec:
  objectives: {ttft: {p95: 2s}}
  pools: [{targetRef: {kind: Deployment, name: drafts}, replicas: {min: 0}}]
  idle:
    after: 15m
    # With flow control on, the endpoint picker queues requests while there is no pod. It exports the queue only
    # after a first request, so its `up` stands in until then. Older releases start the name with inference_extension_.
    wakeQuery: >-
      sum(llm_d_epp_flow_control_queue_size{inference_pool="drafts"}) or 0 * max(up{job="drafts-epp"} == 1)
---
apiVersion: phasetune.io/v1alpha1
kind: InferenceSLO
metadata: {name: behind-envoy}
spec:
  objectives: {ttft: {p95: 2s}}
  pools: [{targetRef: {kind: Deployment, name: summaries}, replicas: {min: 0}}]
  idle:
    after: 15m
    # Envoy answers 503 while a cluster has no host, and counts that here, not among the upstream requests.
    wakeQuery: >-
      sum(increase(envoy_cluster_upstream_cx_none_healthy{envoy_cluster_name="summaries"}[1m]))
