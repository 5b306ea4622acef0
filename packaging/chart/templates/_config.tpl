{{/* The agent's configuration: the value `config`, and what the other values imply. */}}
{{- define "accelnode.config" -}}
{{- $config := deepCopy .Values.config }}
{{- range list "hostRoot" "stateDir" "runDir" "vendorsDir" "nodeName" "kubeconfig" "listen" }}
  {{- if hasKey $config . }}
    {{- fail (printf "config.%s: the chart sets this itself%s" . (ternary "; use metrics.port and metrics.service" "" (eq . "listen"))) }}
  {{- end }}
{{- end }}
{{- $paths := pick $config "kubeletDir" "devicePluginDir" "cdiDir" }}
{{- range $key, $path := set $paths "labels.featureFile" (dig "labels" "featureFile" "" $config) }}
  {{- if and $path (not (hasPrefix "/host/" (toString $path))) }}
    {{- fail (printf "config.%s: the agent sees the host under /host, so write %s" $key (clean (printf "/host/%v" $path))) }}
  {{- end }}
{{- end }}

{{- /* Helm reads a bare `on` or `off` as a boolean. */}}
{{- range prepend ($config.nodeGroups | default list) (dict "config" $config) }}
  {{- $each := .config | default dict }}
  {{- if eq (dig "allocation" "mode" "" $each | toString) "false" }}
    {{- $_ := set $each.allocation "mode" "off" }}
  {{- end }}
  {{- range $family, $mode := dig "labels" "families" dict $each }}
    {{- if kindIs "bool" $mode }}
      {{- $_ := set $each.labels.families $family (ternary "on" "off" $mode) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $implied := list (dict "maintenance" (dict "leaseNamespace" (include "accelnode.leaseNamespace" .))) }}
{{- if or .Values.counters.inline .Values.counters.existingConfigMap }}
  {{- $implied = append $implied (dict "metrics" (dict "counters" "/etc/accelnode/counters.csv")) }}
{{- end }}
{{- if or .Values.rdmaSharedConfig.inline .Values.rdmaSharedConfig.existingConfigMap }}
  {{- $implied = append $implied (dict "rdma" (dict "sharedConfig" "/etc/accelnode/rdma-shared.json")) }}
{{- end }}
{{- /* `helm upgrade --reuse-values` from an earlier chart has no migConfig. */}}
{{- $layouts := .Values.migConfig | default dict }}
{{- if or $layouts.inline $layouts.existingConfigMap }}
  {{- $used := .Values.existingConfigMap }}
  {{- range prepend ($config.nodeGroups | default list) (dict "config" $config) }}
    {{- range $vendor, $keys := (.config | default dict).vendors }}
      {{- if ($keys | default dict).migLayouts }}
        {{- $used = true }}
        {{- $implied = append $implied (dict "vendors" (dict $vendor (dict "migLayouts" (dict "file" "/etc/accelnode/mig.yaml")))) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- if not $used }}
    {{- fail "migConfig: no layout is applied until config.vendors.<name>.migLayouts.enabled is true" }}
  {{- end }}
{{- end }}
{{- range $vendor, $_ := .Values.pluginConfigMaps }}
  {{- $keys := dict "pluginConfigs" (dict "directory" (printf "/etc/accelnode-plugins/%s" $vendor)) }}
  {{- $implied = append $implied (dict "vendors" (dict $vendor $keys)) }}
{{- end }}
{{- range $vendor, $driver := .Values.drivers }}
  {{- if $driver.image }}
    {{- if $.Values.existingConfigMap }}
      {{- fail (printf "drivers.%s.image: the agents learn of a new image from the chart's own ConfigMap, so move existingConfigMap's content to the value config" $vendor) }}
    {{- end }}
    {{- if not (or $driver.root (dig $vendor "knowsRoot" false (include "accelnode.vendors" $ | fromYaml))) }}
      {{- fail (printf "drivers.%s.root: name the host directory in which this image puts its driver" $vendor) }}
    {{- end }}
    {{- $keys := dict "driverImage" (include "accelnode.image" (list $ $driver.image)) }}
    {{- with $driver.root }}
      {{- $_ := set $keys "driverRoot" . }}
    {{- end }}
    {{- $implied = append $implied (dict "vendors" (dict $vendor $keys)) }}
  {{- end }}
{{- end }}
{{- range $implied }}
  {{- $config = mergeOverwrite $config . }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{/* YAML whose key `all` lists the base configuration and each node group's merged one. */}}
{{- define "accelnode.configs" -}}
{{- $config := include "accelnode.config" . | fromYaml }}
{{- $base := omit $config "nodeGroups" }}
{{- $all := list $base }}
{{- range $config.nodeGroups }}
  {{- $all = append $all (mergeOverwrite (deepCopy $base) (.config | default dict)) }}
{{- end }}
{{- toYaml (dict "all" $all) }}
{{- end }}

{{/* The settings whose change restarts the agents. An agent rereads all others while it runs. */}}
{{- define "accelnode.startupConfig" -}}
{{- $keys := pick .Values.config "kubeletDir" "devicePluginDir" "cdiDir" "topologyFile" "logFormat" "logLevel" "monitors" }}
{{- with .Values.profiles }}
  {{- $_ := set $keys "profiles" . }}
{{- end }}
{{- /* Restart for a new installCommand, so that no node has the old one after `helm upgrade --wait`. */}}
{{- range (include "accelnode.configs" . | fromYaml).all }}
  {{- range .vendors }}
    {{- with .installCommand }}
      {{- $_ := set $keys "install" (append ($keys.install | default list) .) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- /* An agent that loses DRA permissions cannot delete its slices. After a restart the kubelet does. */}}
{{- if include "accelnode.slices" . }}
  {{- $_ := set $keys "slices" true }}
{{- end }}
{{- toJson $keys }}
{{- end }}

{{/* The files that the chart keeps in a ConfigMap of its own. */}}
{{- define "accelnode.files" -}}
{{- $files := dict }}
{{- if not .Values.existingConfigMap }}
  {{- $_ := set $files "config.yaml" (printf "%s\n" (include "accelnode.config" .)) }}
{{- end }}
{{- range $value, $file := dict "counters" "counters.csv" "rdmaSharedConfig" "rdma-shared.json" "migConfig" "mig.yaml" }}
  {{- $source := get $.Values $value | default dict }}
  {{- if and $source.inline $source.existingConfigMap }}
    {{- fail (printf "%s: give either inline or existingConfigMap" $value) }}
  {{- else if $source.inline }}
    {{- $_ := set $files $file $source.inline }}
  {{- end }}
{{- end }}
{{- range $name, $profile := .Values.profiles }}
  {{- $_ := set $files (printf "profile-%s.yaml" $name) $profile }}
{{- end }}
{{- toYaml $files }}
{{- end }}

{{/* Takes (list $ CONFIGMAP). One directory, so that the kubelet changes all of its files at once. */}}
{{- define "accelnode.configVolume" -}}
{{- $values := (first .).Values -}}
name: config
projected:
  sources:
    - configMap:
        name: {{ last . }}
        {{- with $values.profiles }}
        items:
          {{- range $key, $_ := include "accelnode.files" (first $) | fromYaml }}
          - {key: {{ $key }}, path: {{ regexReplaceAll "^profile-" $key "vendors.d/" }}}
          {{- end }}
        {{- end }}
    {{- $config := dict "existingConfigMap" $values.existingConfigMap "key" "config.yaml" }}
    {{- range $file, $source := dict "config.yaml" $config "counters.csv" $values.counters "rdma-shared.json" $values.rdmaSharedConfig "mig.yaml" ($values.migConfig | default dict) }}
    {{- if $source.existingConfigMap }}
    - configMap:
        name: {{ $source.existingConfigMap | quote }}
        items:
          - {key: {{ $source.key | quote }}, path: {{ $file }}}
    {{- end }}
    {{- end }}
{{- end }}
