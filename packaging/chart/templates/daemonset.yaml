{{- $name := include "accelnode.name" . }}
{{- $exposed := include "accelnode.exposed" . }}
{{- $hami := include "accelnode.hasMode" (list . "hami") }}
{{- $hamiDirectory := dig "allocation" "hami" "directory" "/usr/local/vgpu" .Values.config }}
{{- $probe := printf "%sport: metrics" (ternary "host: 127.0.0.1, " "" (empty $exposed)) }}
{{- $annotations := deepCopy .Values.podAnnotations }}
{{- if ne (include "accelnode.startupConfig" .) "{}" }}
{{- $_ := set $annotations "accelnode.io/startup-config" (include "accelnode.startupConfig" . | sha256sum) }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "accelnode.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "accelnode.selector" (list . "agent") | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # When two plugins of one resource overlap, the kubelet drops both.
      maxSurge: 0
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels: {{- merge (include "accelnode.selector" (list . "agent") | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "accelnode.pod" . | nindent 6 }}
      hostPID: true
      terminationGracePeriodSeconds: 40
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      # Never select on a wait flag here: this pod is what clears it.
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      {{- with .Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if $hami }}
      initContainers:
        - name: libvgpu
          image: {{ include "accelnode.image" (list . .Values.hami.image) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - sh
            - -ec
            - | {{- .Files.Get "files/install-libvgpu.sh" | trim | nindent 14 }}
          env:
            - {name: LIBRARY, value: {{ .Values.hami.library | quote }}}
            - {name: DIRECTORY, value: {{ $hamiDirectory | quote }}}
            {{- include "accelnode.idleEnv" . | trim | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seLinuxOptions: {type: spc_t}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: vgpu, mountPath: {{ $hamiDirectory | quote }}}
      {{- end }}
      containers:
        - name: accelnode
          {{- include "accelnode.agentImage" . | nindent 10 }}
          args: [run, --require-live]
          env:
            {{- include "accelnode.agentEnv" . | nindent 12 }}
            {{- if $exposed }}
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: ACCELNODE_LISTEN
              value: "[$(POD_IP)]:{{ .Values.metrics.port }}"
            {{- else }}
            # For Prometheus on another host, use ":{{ .Values.metrics.port }}".
            - name: ACCELNODE_LISTEN
              value: 127.0.0.1:{{ .Values.metrics.port }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          securityContext:
            privileged: true
          resources: {{- toYaml .Values.resources | nindent 12 }}
          startupProbe:
            httpGet: { {{- $probe }}, path: /healthz}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: { {{- $probe }}, path: /healthz}
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: { {{- $probe }}, path: /readyz}
            periodSeconds: 10
            timeoutSeconds: 10
          volumeMounts:
            # Driver containers mount their roots after this pod has started.
            - {name: host, mountPath: /host, mountPropagation: HostToContainer}
            - {name: state, mountPath: /var/lib/accelnode}
            - {name: run, mountPath: /run/accelnode}
            - {name: config, mountPath: /etc/accelnode, readOnly: true}
            {{- range $vendor, $_ := .Values.pluginConfigMaps }}
            - {name: {{ $vendor }}-plugin, mountPath: /etc/accelnode-plugins/{{ $vendor }}, readOnly: true}
            {{- end }}
      volumes:
        - name: host
          hostPath: {path: /, type: Directory}
        - name: state
          hostPath: {path: /var/lib/accelnode, type: DirectoryOrCreate}
        - name: run
          hostPath: {path: /run/accelnode, type: DirectoryOrCreate}
        - {{ include "accelnode.configVolume" (list . $name) | indent 10 | trim }}
        {{- range $vendor, $configMap := .Values.pluginConfigMaps }}
        - name: {{ $vendor }}-plugin
          configMap: {name: {{ $configMap | quote }}}
        {{- end }}
        {{- if $hami }}
        - name: vgpu
          hostPath: {path: {{ $hamiDirectory | quote }}, type: DirectoryOrCreate}
        {{- end }}
