{{- $labels := include "modelshelf.labels" (list . "replica") }}
{{- if not .Values.serviceAccount.name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "modelshelf.name" . | quote }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{- include "modelshelf.texts" .Values.serviceAccount.annotations | nindent 4 }}
{{- end }}
{{- if not .Values.predictor.tokenSecret }}
{{- $secret := include "modelshelf.tokenSecret" . }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $secret }}
  labels: {{- $labels | nindent 4 }}
data:
  {{- /* An upgrade keeps the token that callers have. */}}
  token: {{ lookup "v1" "Secret" .Release.Namespace $secret | dig "data" "token" (randAlphaNum 48 | b64enc) }}
{{- end }}
