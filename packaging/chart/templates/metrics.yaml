{{- if include "accelnode.exposed" . -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "accelnode.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "accelnode.labels" . | nindent 4 }}
  {{- with .Values.metrics.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  # Headless: each agent serves only its own node's metrics, so there is nothing to balance.
  clusterIP: None
  selector: {{- include "accelnode.selector" (list . "agent") | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.metrics.port }}, targetPort: metrics}
{{- end }}
{{- if .Values.metrics.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "accelnode.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "accelnode.labels" . | fromYaml) .Values.metrics.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "accelnode.selector" (list . "agent") | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.metrics.serviceMonitor.interval }}
      # The labels namespace, pod and container name the device's user, and must not become the agent's.
      honorLabels: true
      relabelings:
        - {action: labeldrop, regex: namespace|pod|container}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
{{- end }}
