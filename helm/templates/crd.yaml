{{- if .Values.crds.install }}
{{ .Files.Get "files/crd.yaml" }}
---
{{ .Files.Get "files/gpubudget-crd.yaml" }}
{{- end }}
