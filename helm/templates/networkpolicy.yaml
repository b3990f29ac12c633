{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ include "phasetune.name" . }}, namespace: {{ .Release.Namespace }}}
spec:
  podSelector:
    matchLabels: {{ include "phasetune.labels" . }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9443}]
    - ports: [{port: 8080}]
      from: {{ toJson .Values.networkPolicy.metricsFrom }}
{{- range .Values.networkPolicy.sidecarNamespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ include "phasetune.name" $ }}-sidecars, namespace: {{ . | quote }}}
spec:
  podSelector:
    matchExpressions: [{key: phasetune.io/level, operator: Exists}]
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9470}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ $.Release.Namespace }}}
          podSelector:
            matchLabels: {{ include "phasetune.labels" $ }}
        {{- range $.Values.networkPolicy.metricsFrom }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
{{- end }}
