{{/* Short enough for the longest suffix, and for a StatefulSet's own. */}}
{{- define "modelshelf.name" -}}
{{ .Release.Name | replace "." "-" | trunc 43 | trimAll "-" }}
{{- end }}

{{/* Takes the chart and the component. */}}
{{- define "modelshelf.labels" -}}
app.kubernetes.io/name: modelshelf
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "modelshelf.tokenSecret" -}}
{{ .Values.predictor.tokenSecret | default (printf "%s-token" (include "modelshelf.name" .)) }}
{{- end }}

{{/* Takes the uid. It passes the "restricted" Pod Security Standard. */}}
{{- define "modelshelf.restricted" -}}
runAsUser: {{ . }}
runAsGroup: {{ . }}
runAsNonRoot: true
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A number in a values file is a float, which would print as 2e+10. */}}
{{- define "modelshelf.text" -}}
{{ if kindIs "string" . }}{{ . }}{{ else if not (kindIs "invalid" .) }}{{ toJson . }}{{ end }}
{{- end }}

{{- define "modelshelf.env" -}}
{{- range $name, $value := . }}
- name: {{ $name | quote }}
  value: {{ include "modelshelf.text" $value | quote }}
{{- end }}
{{- end }}

{{/* Labels and annotations must be texts, and --set makes `true` and `42` something else. */}}
{{- define "modelshelf.texts" -}}
{{- $texts := dict }}
{{- range $name, $value := . }}{{ $_ := set $texts $name (include "modelshelf.text" $value) }}{{ end }}
{{- toYaml $texts }}
{{- end }}

{{- define "modelshelf.preload" -}}
{{- $names := list }}
{{- range ternary (list .) . (kindIs "string" .) }}{{ $names = append $names (include "modelshelf.text" .) }}{{ end }}
{{- join "," $names }}
{{- end }}

{{- define "modelshelf.bytes" -}}
{{- $size := include "modelshelf.text" . | nospace | lower | trimSuffix "b" }}
{{- if not (regexMatch "^[0-9]+([.][0-9]+)?([kmgt]i?)?$" $size) }}
{{- fail (printf "cache: %v is not a size: write it like 20Gi or 20G" .) }}
{{- end }}
{{- $units := dict "" 1 "k" 1e3 "m" 1e6 "g" 1e9 "t" 1e12 "ki" 1024 "mi" 1048576 "gi" 1073741824 "ti" 1099511627776 }}
{{- mulf (regexFind "^[0-9.]+" $size) (get $units (regexFind "[a-z]+" $size)) | int64 }}
{{- end }}

{{/* A share is of cache.size. The sidecar would take it to be of the node's whole disk. */}}
{{- define "modelshelf.budget" -}}
{{- $size := include "modelshelf.bytes" .Values.cache.size | int64 }}
{{- $given := include "modelshelf.text" .Values.cache.budget | nospace }}
{{- $budget := 0 }}
{{- if hasSuffix "%" $given }}
{{- $budget = divf (mulf $size (trimSuffix "%" $given)) 100 | int64 }}
{{- else }}
{{- $budget = include "modelshelf.bytes" $given | int64 }}
{{- end }}
{{- if or (ge $budget $size) (lt $budget 65536) }}
{{- fail "cache.budget must be a size or a share, such as 18Gi or 90%, and below cache.size, or Kubernetes may evict the pod" }}
{{- end }}
{{- $budget }}
{{- end }}

{{- define "modelshelf.config" -}}
{{- if not (or .Values.models .Values.settings.models .Values.settings.model .Values.settings.allow_source) }}
{{- fail "there are no models to serve: add --set models=s3://bucket/models" }}
{{- end }}
{{- $own := dict "cache_dir" "/var/cache/modelshelf" "disk_budget" (include "modelshelf.budget" .) "listen" "127.0.0.1:8077" "ops_listen" "0.0.0.0:9077" }}
{{- range $key, $_ := .Values.settings }}
{{- if hasKey $own ($key | lower | replace "-" "_") }}
{{- fail (printf "the chart sets settings.%s itself: leave it out, and size the cache under `cache`" $key) }}
{{- end }}
{{- end }}
{{- range $key := list "name_depth" "ready_file" | concat (keys $own) }}
{{- if hasKey $.Values.sidecar.env (printf "MODELSHELF_%s" (upper $key)) }}
{{- fail (printf "the chart has to know %s: take it out of sidecar.env, and use `cache` or `settings`" $key) }}
{{- end }}
{{- end }}
{{- with .Values.models }}{{ $_ := set $own "models" . }}{{ end }}
{{- with .Values.preload }}{{ $_ := set $own "preload" (include "modelshelf.preload" . | splitList ",") }}{{ end }}
{{- merge $own .Values.settings | toYaml }}
{{- end }}
