{{- define "modelshelf.pod" -}}
{{- $name := include "modelshelf.name" . }}
{{- $size := include "modelshelf.bytes" .Values.cache.size -}}
serviceAccountName: {{ .Values.serviceAccount.name | default $name | quote }}
automountServiceAccountToken: false # A cloud's identity comes in a volume of its own.
enableServiceLinks: false # A Service's variables can look like settings.
terminationGracePeriodSeconds: 45 # for the sleep, the gateway's drain and the sidecars' end
initContainers:
  - name: modelshelf
    image: {{ .Values.sidecar.image | quote }}
    restartPolicy: Always # So it starts before the predictor, and stops after it.
    {{- /* Kubernetes takes a pod out of its Service while any container restarts. */}}
    command: [sh, -c, {{ .Files.Get "files/keep-running.sh" | quote }}, sh, modelshelf]
    args: [serve, --config, /etc/modelshelf/config.yaml]
    env: {{- include "modelshelf.env" .Values.sidecar.env | default "[]" | nindent 6 }}
    {{- with .Values.sidecar.secret }}
    envFrom:
      - secretRef: {name: {{ quote . }}}
    {{- end }}
    ports:
      - {name: ops, containerPort: 9077}
    {{- /* It has no readinessProbe, since loaded models serve without it. */}}
    startupProbe:
      httpGet: {path: /readyz, port: ops}
      periodSeconds: 1
      failureThreshold: 1800
    livenessProbe:
      httpGet: {path: /healthz, port: ops}
      timeoutSeconds: 10
      failureThreshold: 6
    {{- /* The request has the pod put on a node that has room for the cache. */}}
    resources: {{- merge (deepCopy .Values.sidecar.resources) (dict "requests" (dict "ephemeral-storage" $size)) | toYaml | nindent 6 }}
    securityContext: {{- include "modelshelf.restricted" 65532 | nindent 6 }}
    volumeMounts:
      - {name: cache, mountPath: /var/cache/modelshelf}
      - {name: config, mountPath: /etc/modelshelf, readOnly: true}
  {{- with .Values.server }}
  - name: server
    restartPolicy: Always
    {{- toYaml . | nindent 4 }}
    {{- /* As the predictor, which must be able to delete what it adds to a model's folder. */}}
    securityContext: {{- include "modelshelf.restricted" 65533 | nindent 6 }}
    volumeMounts:
      - {name: cache, mountPath: /var/cache/modelshelf, readOnly: true}
      - {name: served, mountPath: /served}
      - {name: tmp, mountPath: /tmp}
      - {name: shm, mountPath: /dev/shm}
  {{- end }}
containers:
  {{- with .Values.predictor }}
  - name: predictor
    image: {{ .image | quote }}
    command: {{ toJson .command }}
    args: {{ toJson .args }}
    {{- $preload := include "modelshelf.preload" ($.Values.preload | default list) }}
    {{- $env := dict "MODELSHELF_SIDECAR" "127.0.0.1:8077" "MODELSHELF_LISTEN" (printf "0.0.0.0:%v" .port) "MODELSHELF_TOKEN_FILE" "/etc/modelshelf/token" "MODELSHELF_PRELOAD" $preload "MODELSHELF_LOG_FORMAT" ($.Values.settings.log_format | default "plain") }}
    {{- $_ := set $env "MODELSHELF_REQUIRE_PRELOAD" $.Values.requirePreload }}
    {{- with .grpcPort }}{{ $_ := set $env "MODELSHELF_GRPC_LISTEN" (printf "0.0.0.0:%v" .) }}{{ end }}
    env: {{- include "modelshelf.env" (mergeOverwrite $env .env) | trim | nindent 6 }}
    ports:
      - {name: http, containerPort: {{ .port }}}
      {{- with .grpcPort }}
      - {name: grpc, containerPort: {{ . }}}
      {{- end }}
    readinessProbe:
      httpGet: {path: {{ quote .readinessPath }}, port: http}
      periodSeconds: 2
      timeoutSeconds: 5
    lifecycle:
      preStop:
        sleep: {seconds: 5} # until no new request is sent here
    resources: {{- toYaml .resources | nindent 6 }}
    securityContext: {{- include "modelshelf.restricted" 65533 | nindent 6 }}
    volumeMounts:
      - {name: cache, mountPath: /var/cache/modelshelf, readOnly: true}
      - {name: token, mountPath: /etc/modelshelf, readOnly: true}
      - {name: tmp, mountPath: /tmp}
      {{- if $.Values.server }}
      - {name: served, mountPath: /served}
      {{- end }}
  {{- end }}
volumes:
  - {name: cache, emptyDir: {sizeLimit: {{ quote $size }}}}
  - {name: config, configMap: {name: {{ $name }}-config}}
  - {name: token, secret: {secretName: {{ include "modelshelf.tokenSecret" . | quote }}}}
  - {name: tmp, emptyDir: {}}
  {{- if .Values.server }}
  - {name: served, emptyDir: {}}
  - {name: shm, emptyDir: {medium: Memory}}
  {{- end }}
{{- end }}
