apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "accelnode.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "accelnode.labels" . | nindent 4 }}
# See docs/configuration.md.
data: {{- include "accelnode.files" . | nindent 2 }}
