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
        {{- include "modelshelf.texts" (merge (fromYaml $labels) .Values.podLabels) | nindent 8 }}
      {{- $annotations := dict "checksum/config" (sha256sum $config) "prometheus.io/scrape" "true" "prometheus.io/port" "9077" }}
      annotations:
        {{- include "modelshelf.texts" (mergeOverwrite $annotations .Values.podAnnotations) | nindent 8 }}
    {{- range $list := list "containers" "initContainers" "volumes" }}
    {{- if hasKey $.Values.pod $list }}{{ fail (printf "the chart makes pod.%s itself: for a pod of your own, use deploy/kustomize" $list) }}{{ end }}
    {{- end }}
    spec: {{- mergeOverwrite (include "modelshelf.pod" . | fromYaml) .Values.pod | toYaml | nindent 6 }}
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
    {{- if .Values.predictor.grpcPort }}
    - {name: grpc, port: 8081, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    {{- end }}
