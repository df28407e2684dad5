{{- $name := include "modelshelf.name" . }}
{{- $own := include "modelshelf.labels" (list . "replica") }}
{{- $labels := include "modelshelf.texts" (merge (fromYaml $own) .Values.monitoring.labels) }}
{{- if .Values.monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ quote $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $own | nindent 6 }}
  podMetricsEndpoints:
    - port: ops
    {{- if .Values.monitoring.gateway }}
    - port: http
      authorization:
        credentials: {name: {{ include "modelshelf.tokenSecret" . | quote }}, key: token}
    {{- end }}
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ quote $name }}
  labels: {{- $labels | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels:
    grafana_dashboard: "1"
    {{- $labels | nindent 4 }}
data:
  modelshelf.json: | {{- .Files.Get "files/grafana.json" | nindent 4 }}
{{- end }}
