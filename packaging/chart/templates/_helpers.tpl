{{- define "accelnode.name" -}}
{{- $name := ternary .Release.Name (printf "%s-accelnode" .Release.Name) (contains "accelnode" .Release.Name) -}}
{{- $name | trunc 40 | trimAll "-." | replace "." "-" -}}
{{- end }}

{{/* Takes (list $ ROLE). A pod's labels hold no version, so a new chart alone restarts none. */}}
{{- define "accelnode.selector" -}}
app.kubernetes.io/name: {{ include "accelnode.name" (first .) }}{{ if ne (last .) "agent" }}-{{ last . }}{{ end }}
{{- end }}

{{- define "accelnode.labels" -}}
app.kubernetes.io/name: {{ include "accelnode.name" . }}
app.kubernetes.io/part-of: accelnode
{{- end }}

{{/* Takes (list $ IMAGE). A name's first part is a registry if it has a dot or a port, or is localhost. */}}
{{- define "accelnode.image" -}}
{{- with (first .).Values.registry -}}
{{ trimSuffix "/" . }}/{{ regexReplaceAll "^([^/]*[.:][^/]*|localhost)/" (last $) "" }}
{{- else -}}
{{ last . }}
{{- end }}
{{- end }}

{{- define "accelnode.agentImage" -}}
{{- $name := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) -}}
image: {{ include "accelnode.image" (list . $name) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The fields that every pod spec shares. */}}
{{- define "accelnode.pod" -}}
# Kernel events reach only the host's network namespace, and nothing here should wait for a CNI.
hostNetwork: true
{{- with .Values.priorityClassName }}
priorityClassName: {{ . | quote }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "accelnode.agentEnv" -}}
- name: ACCELNODE_HOST_ROOT
  value: /host
- name: ACCELNODE_NODE_NAME
  valueFrom:
    fieldRef:
      fieldPath: spec.nodeName
{{- end }}

{{/* What the templates need to know of each vendor. */}}
{{- define "accelnode.vendors" -}}
{{ .Files.Get "files/vendors.yaml" }}
{{- end }}

{{/* Variables that keep a vendor's runtime, when the default, from asking for an unloaded driver. */}}
{{- define "accelnode.idleEnv" -}}
{{- range include "accelnode.vendors" . | fromYaml }}
{{- range $name, $value := .idleEnv }}
- {name: {{ $name }}, value: {{ $value }}}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ DRIVER RDMA-HEADERS). Where the image finds the headers: container, host or none. */}}
{{- define "accelnode.ofed" -}}
{{- $driver := index . 1 }}
{{- $wanted := dig "ofed" "auto" $driver }}
{{- $waits := hasPrefix (last .).below (dig "waitFor" "" $driver) }}
{{- if ne $wanted "auto" }}{{ $wanted }}{{ else if or (dig (last .).from "image" "" (first .).Values.drivers) $waits }}container{{ else }}host{{ end }}
{{- end }}

{{/* OpenShift admits a privileged pod only if its account may use this constraint. */}}
{{- define "accelnode.sccRule" -}}
apiGroups: [security.openshift.io]
resources: [securitycontextconstraints]
resourceNames: [privileged]
verbs: [use]
{{- end }}

{{/* Predicates, which render as "true" or as nothing. */}}

{{- define "accelnode.openshift" -}}
{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}true{{ end }}
{{- end }}

{{- define "accelnode.exposed" -}}
{{- if or .Values.metrics.service.enabled .Values.metrics.serviceMonitor.enabled }}true{{ end }}
{{- end }}

{{- define "accelnode.reloads" -}}
{{- $wanted := false }}
{{- range (include "accelnode.configs" . | fromYaml).all }}
{{- $wanted = or $wanted (dig "maintenance" "remoteReloads" true .) }}
{{- range .vendors }}
{{- $wanted = or $wanted .driverImage (dig "migLayouts" "enabled" false (. | default dict)) }}
{{- end }}
{{- end }}
{{- if $wanted }}true{{ end }}
{{- end }}

{{- define "accelnode.slices" -}}
{{- if or (include "accelnode.hasMode" (list . "dra")) .Values.dra.keepPermissions }}true{{ end }}
{{- end }}

{{/* Takes (list $ MODE). Whether the base or any node group uses this allocation mode. */}}
{{- define "accelnode.hasMode" -}}
{{- $modes := list }}
{{- range (include "accelnode.configs" (first .) | fromYaml).all }}
{{- $modes = append $modes (dig "allocation" "mode" "device-plugin" .) }}
{{- end }}
{{- if has (last .) $modes }}true{{ end }}
{{- end }}

{{- define "accelnode.leaseNamespace" -}}
{{- dig "maintenance" "leaseNamespace" .Release.Namespace .Values.config }}
{{- end }}

{{/* YAML whose key `names` lists the resources that nodes in `dra` mode serve to pods without a claim. */}}
{{- define "accelnode.extendedResources" -}}
{{- $wanted := .Values.dra.extendedResources | default dict }}
{{- $names := $wanted.names | default list }}
{{- $known := include "accelnode.vendors" . | fromYaml }}
{{- range $config := (include "accelnode.configs" . | fromYaml).all }}
  {{- if eq (dig "allocation" "mode" "" $config) "dra" }}
    {{- $given := $config.vendors | default dict }}
    {{- range $name := keys $known $given | uniq }}
      {{- $vendor := get $known $name | default dict }}
      {{- $own := get $given $name | default dict }}
      {{- if and (not $vendor.pooled) (dig "enabled" true $own) (dig "devicePlugin" true $own) }}
        {{- $usual := ternary (list $own.resourceName) ($vendor.resources | default list) (hasKey $own "resourceName") }}
        {{- $names = concat $names $usual (values ($own.resourceByModel | default dict)) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and (dig "enabled" true $wanted) $names }}
  {{- /* The scheduler uses one DeviceClass per name, so skip the names that another DRA driver serves. */}}
  {{- range (lookup "resource.k8s.io/v1" "DeviceClass" "" "").items }}
    {{- if not (hasSuffix ".accelnode.io" .metadata.name) }}
      {{- $names = without $names (.spec.extendedResourceName | default "") }}
    {{- end }}
  {{- end }}
  {{- toYaml (dict "names" (uniq $names)) }}
{{- end }}
{{- end }}
