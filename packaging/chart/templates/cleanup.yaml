{{- /*
Helm runs these after it has deleted the release, so they bring their own account and configuration.
A preStop hook could not do this job: it would strip the labels on every upgrade.
*/ -}}
{{- define "accelnode.hook" -}}
name: {{ include "accelnode.name" . }}-cleanup
labels: {{- include "accelnode.labels" . | nindent 2 }}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- define "accelnode.cleanupPod" -}}
{{- $name := printf "%s-cleanup" (include "accelnode.name" .) -}}
name: {{ $name }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "accelnode.selector" (list . "cleanup") | nindent 2 }}
spec:
  serviceAccountName: {{ $name }}
  {{- include "accelnode.pod" . | nindent 2 }}
  hostPID: true
  restartPolicy: Never
  tolerations:
    - operator: Exists
  containers:
    - name: cleanup
      {{- include "accelnode.agentImage" . | nindent 6 }}
      # These directories are reached through /host and not mounted, so that they can be removed.
      args: [cleanup, --state-dir, /host/var/lib/accelnode, --run-dir, /host/run/accelnode]
      env: {{- include "accelnode.agentEnv" . | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        privileged: true
      resources: {{- toYaml .Values.resources | nindent 8 }}
      volumeMounts:
        - {name: host, mountPath: /host, mountPropagation: HostToContainer}
        - {name: config, mountPath: /etc/accelnode, readOnly: true}
  volumes:
    - name: host
      hostPath: {path: /, type: Directory}
    - {{ include "accelnode.configVolume" (list . $name) | indent 6 | trim }}
{{- end }}

{{- if .Values.cleanup.enabled }}
{{- $name := printf "%s-cleanup" (include "accelnode.name" .) }}
{{- /* On Nodes outside our nodeSelector, the labels may belong to another release or a systemd service. */}}
{{- $terms := list }}
{{- range $key, $value := .Values.nodeSelector }}
{{- $terms = append $terms (printf "%s=%s" $key $value) }}
{{- end }}
{{- $roles := dict .Release.Namespace (list (dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "create" "list" "delete"))) }}
{{- if include "accelnode.reloads" . }}
{{- $namespace := include "accelnode.leaseNamespace" . }}
{{- $leases := dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "verbs" (list "list" "delete") }}
{{- $_ := set $roles $namespace (append (get $roles $namespace | default list) $leases) }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ .Release.Namespace | quote }}
  {{- include "accelnode.hook" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "accelnode.hook" . | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- if include "accelnode.slices" . }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, delete]
  {{- end }}
  {{- if include "accelnode.openshift" . }}
  - {{ include "accelnode.sccRule" . | indent 4 | trim }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "accelnode.hook" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- range $namespace, $rules := $roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: {{ $namespace | quote }}
  {{- include "accelnode.hook" $ | nindent 2 }}
rules: {{- toYaml $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: {{ $namespace | quote }}
  {{- include "accelnode.hook" $ | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  namespace: {{ .Release.Namespace | quote }}
  {{- include "accelnode.hook" . | nindent 2 }}
data: {{- set (include "accelnode.files" . | fromYaml) "pod.json" (include "accelnode.cleanupPod" . | fromYaml | toJson) | toYaml | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ .Release.Namespace | quote }}
  {{- include "accelnode.hook" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 0
  # Without a deadline, a stuck pod could start much later and clean up a new installation.
  activeDeadlineSeconds: {{ add .Values.cleanup.timeoutSeconds 300 }}
  # Helm leaves a failed Job behind. Keep it for a day: its log names the nodes that are not clean.
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels: {{- include "accelnode.selector" (list . "cleanup-nodes") | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "accelnode.pod" . | nindent 6 }}
      restartPolicy: Never
      # Where the agents ran, the image is already there.
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      {{- with .Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      # Only named taints: tolerating all of them could put this pod on a node that is down.
      tolerations:
        {{- $keys := list }}
        {{- range include "accelnode.vendors" . | fromYaml }}
        {{- $keys = concat (.taints | default list) $keys }}
        {{- end }}
        {{- $keys = concat (list "node-role.kubernetes.io/control-plane" "node.kubernetes.io/unschedulable") $keys }}
        {{- range (include "accelnode.configs" . | fromYaml).all }}
        {{- $keys = append $keys (dig "cluster" "startupTaint" "" .) }}
        {{- end }}
        {{- range $keys | compact | uniq }}
        - {key: {{ . | quote }}, operator: Exists}
        {{- end }}
        {{- range .Values.tolerations }}
        {{- if .key }}
        - {{ toJson . }}
        {{- end }}
        {{- end }}
      containers:
        - name: cleanup-nodes
          {{- include "accelnode.agentImage" . | nindent 10 }}
          args:
            - cleanup-nodes
            - /etc/cleanup/pod.json
            - --timeout={{ int .Values.cleanup.timeoutSeconds }}
            - {{ printf "--selector=%s" (.Values.cleanup.selector | default (join "," $terms)) | quote }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: pod, mountPath: /etc/cleanup, readOnly: true}
      volumes:
        - name: pod
          configMap: {name: {{ $name }}}
{{- end }}
