{{- if include "accelnode.hasMode" (list . "dra") }}
{{- if semverCompare "<1.34.0-0" .Capabilities.KubeVersion.Version }}
{{- fail (printf "config.allocation.mode: dra needs Kubernetes 1.34 or newer, and this is %s" .Capabilities.KubeVersion.Version) }}
{{- end }}
{{- $own := "device.attributes[\"dra.accelnode.io\"]" }}
{{- $instance := printf "\"profile\" in %s" $own }}
{{- $accelerator := list (printf "%s.role == \"accelerator\"" $own) (printf "!(%s)" $instance) }}
{{- $classes := dict "accelerator" $accelerator "nic" (list (printf "%s.role == \"nic\"" $own)) "mig" (list $instance) }}
{{- range $name, $vendor := include "accelnode.vendors" . | fromYaml }}
{{- if $vendor.accelerator }}
{{- $_ := set $classes $name (append $accelerator (printf "%s.vendor == %q" $own $name)) }}
{{- end }}
{{- end }}
{{- $resources := dict }}
{{- range (include "accelnode.extendedResources" . | fromYaml).names }}
{{- $class := printf "%s-%s" (regexReplaceAll "[^a-z0-9]+" (lower .) "-" | trunc 50 | trimAll "-") (sha256sum . | trunc 8) }}
{{- /* An attribute holds 64 bytes, so the agent publishes the hash of a longer name. */}}
{{- $value := ternary . (sha256sum .) (le (len .) 64) }}
{{- $_ := set $classes $class (list (printf "\"resource\" in %s" $own) (printf "%s.resource == %q" $own $value)) }}
{{- $_ := set $resources $class . }}
{{- end }}
{{- range $class, $conditions := $classes }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $class }}.accelnode.io
  labels: {{- include "accelnode.labels" $ | nindent 4 }}
spec:
  {{- with get $resources $class }}
  extendedResourceName: {{ quote . }}
  {{- end }}
  selectors:
    # Test the driver first: reading an attribute that a device lacks aborts the allocation.
    - cel:
        expression: >-
          device.driver == "dra.accelnode.io"
          {{- range $conditions }}
          && {{ . }}
          {{- end }}
{{- end }}
{{- end }}
