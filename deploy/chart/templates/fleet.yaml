{{- if .Values.fleet.enabled }}
{{- if and (kindIs "invalid" .Values.replicas) (not .Values.fleet.maxReplicas) }}
{{- fail "the proxy has to know how many replicas there can be: set fleet.maxReplicas" }}
{{- end }}
{{- $name := include "modelshelf.name" . }}
{{- $labels := include "modelshelf.labels" (list . "proxy") }}
{{- $config := tpl (.Files.Get "files/nginx.conf") . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-replicas
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None # Each replica has a name in DNS while it is ready.
  selector: {{- include "modelshelf.labels" (list . "replica") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.predictor.port }}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-proxy
  labels: {{- $labels | nindent 4 }}
data:
  nginx.conf: | {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-proxy
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.fleet.proxies }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config }}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      imagePullSecrets: {{ .Values.pod.imagePullSecrets | default list | toJson }}
      containers:
        - name: nginx
          image: {{ .Values.fleet.image | quote }}
          command: [nginx, -e, stderr, -c, /etc/modelshelf/nginx.conf]
          ports:
            - {name: http, containerPort: 8000}
            {{- if .Values.predictor.grpcPort }}
            - {name: grpc, containerPort: 8001}
            {{- end }}
          readinessProbe:
            httpGet: {path: /proxy/ready, port: http}
            periodSeconds: 2
          lifecycle:
            preStop:
              sleep: {seconds: 5} # until no new request is sent here
          resources: {{- toYaml .Values.fleet.resources | nindent 12 }}
          securityContext: {{- include "modelshelf.restricted" 101 | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/modelshelf, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: {{ $name }}-proxy}}
        - {name: tmp, emptyDir: {}}
{{- end }}
