{{- range $vendor, $driver := .Values.drivers }}
{{- if $driver.image }}
{{- $image := include "accelnode.image" (list $ $driver.image) }}
{{- $selector := printf "%s\naccelnode.io/driver: %s" (include "accelnode.selector" (list $ "driver")) $vendor }}
{{- $paths := concat ($driver.hostPaths | default list) ($driver.extraHostPaths | default list) }}
{{- $env := deepCopy ($driver.env | default dict) }}
{{- $command := $driver.command }}
{{- $rdma := dig $vendor "rdmaHeaders" dict (include "accelnode.vendors" $ | fromYaml) }}
{{- $ofed := "none" }}
{{- if $rdma }}
  {{- $ofed = include "accelnode.ofed" (list $ $driver $rdma) }}
{{- end }}
{{- if ne $ofed "none" }}
  {{- $headers := $rdma.path }}
  {{- $targets := list }}
  {{- range $paths }}
    {{- $targets = append $targets (.mountPath | default .path) }}
  {{- end }}
  {{- if and (eq $ofed "host") (not (has $headers $targets)) }}
    {{- /* Writable, because the image adds a link for the running kernel there. */}}
    {{- $paths = append $paths (dict "path" "/usr/src" "mountPath" $headers) }}
  {{- end }}
  {{- if and $command (not (hasKey $env $rdma.variable)) }}
    {{- $_ := set $env $rdma.variable "true" }}
    {{- /* The RHEL images exit if this variable is true on a host with a NIC but no headers. */}}
    {{- $guard := printf "[ -d %s/%s ] || export %s=false; exec \"$@\"" $headers $rdma.directory $rdma.variable }}
    {{- $command = concat (list "sh" "-c" $guard "sh") $command }}
  {{- end }}
{{- end }}
{{- $mounts := list }}
{{- range $index, $path := $paths }}
{{- $mount := dict "name" (printf "host-%d" $index) "mountPath" ($path.mountPath | default $path.path) }}
{{- $mounts = append $mounts (merge $mount (pick $path "readOnly" "mountPropagation")) }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "accelnode.name" $ }}-{{ $vendor }}-driver
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- $selector | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  # Once it has a Lease and the cards are free, an agent replaces its node's pod through the label below.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- if include "accelnode.openshift" $ }}
      serviceAccountName: {{ include "accelnode.name" $ }}-driver
      {{- end }}
      {{- include "accelnode.pod" $ | nindent 6 }}
      hostPID: true
      terminationGracePeriodSeconds: 300
      nodeSelector: {{- merge (dict (printf "accelnode.io/%s.driver-container" $vendor) "true") $.Values.nodeSelector | toYaml | nindent 8 }}
      # The label says where an agent wants this pod. A cordon or a startup taint must not keep it off.
      tolerations:
        - operator: Exists
      {{- with $.Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $driver.waitFor }}
      initContainers:
        - name: wait
          image: {{ $image | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [sh, -c, 'echo "waiting for $0"; until [ -e "$0" ]; do sleep 2; done', {{ . | quote }}]
          env:
            {{- include "accelnode.idleEnv" $ | trim | nindent 12 }}
          securityContext:
            privileged: true
          volumeMounts: {{- toYaml $mounts | nindent 12 }}
      {{- end }}
      containers:
        - name: driver
          image: {{ $image | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          {{- with $command }}
          command: {{ toJson . }}
          {{- end }}
          {{- with pick $driver "args" "resources" }}
          {{- toYaml . | nindent 10 }}
          {{- end }}
          env:
            {{- include "accelnode.idleEnv" $ | trim | nindent 12 }}
            {{- range $key, $value := $env }}
            - {name: {{ $key | quote }}, value: {{ $value | quote }}}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: true
            seLinuxOptions: {level: s0}
          {{- with $driver.readyCheck }}
          # Compiling a driver takes minutes.
          startupProbe:
            exec:
              command:
                - sh
                - -c
                {{- if $driver.readyFile }}
                - {{ printf "(%s) && mkdir -p %s && : >%s" . (dir $driver.readyFile) $driver.readyFile | quote }}
                {{- else }}
                - {{ . | quote }}
                {{- end }}
            periodSeconds: 5
            timeoutSeconds: 60
            failureThreshold: 360
          {{- end }}
          {{- with $driver.readyFile }}
          # A crash skips preStop, so postStart removes the stale ready file while the driver is rebuilt.
          lifecycle:
            postStart:
              exec: {command: [rm, -f, {{ . | quote }}]}
            preStop:
              exec: {command: [rm, -f, {{ . | quote }}]}
          {{- end }}
          volumeMounts: {{- toYaml $mounts | nindent 12 }}
      volumes:
        {{- range $index, $path := $paths }}
        - {name: host-{{ $index }}, hostPath: {{ pick $path "path" "type" | toJson }}}
        {{- end }}
{{- end }}
{{- end }}
