{{- $name := include "modelshelf.name" . }}
{{- $labels := include "modelshelf.labels" (list . "replica") }}
{{- $config := include "modelshelf.config" . }}
apiVersion: apps/v1
# In a fleet a model's place follows from the replicas' names, so those must last.
kind: {{ ternary "StatefulSet" "Deployment" .Values.fleet.enabled }}
metadata:
  name: {{ quote $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not (kindIs "invalid" .Values.replicas) }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- if .Values.fleet.enabled }}
  serviceName: {{ $name }}-replicas
  podManagementPolicy: Parallel
  minReadySeconds: 35 # A name that DNS has just lacked stays unknown for up to 30 s.
  {{- end }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $labels | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        checksum/config: {{ sha256sum $config }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "9077"
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec: {{- include "modelshelf.pod" . | nindent 6 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-config
  labels: {{- $labels | nindent 4 }}
data:
  config.yaml: | {{- $config | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ quote $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- include "modelshelf.labels" (list . (ternary "proxy" "replica" .Values.fleet.enabled)) | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
