{{- if include "accelnode.hasMode" (list . "dra") }}
{{- if semverCompare "<1.34.0-0" .Capabilities.KubeVersion.Version }}
{{- fail (printf "config.allocation.mode: dra needs Kubernetes 1.34 or newer, and this is %s" .Capabilities.KubeVersion.Version) }}
{{- end }}
{{- $classes := dict "accelerator" (dict "role" "accelerator") "nic" (dict "role" "nic") }}
{{- range $name, $vendor := include "accelnode.vendors" . | fromYaml }}
{{- if $vendor.accelerator }}
{{- $_ := set $classes $name (dict "role" "accelerator" "vendor" $name) }}
{{- end }}
{{- end }}
{{- range $class, $attributes := $classes }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $class }}.accelnode.io
  labels: {{- include "accelnode.labels" $ | nindent 4 }}
spec:
  selectors:
    # The driver comes first: reading an attribute that a device lacks aborts the allocation.
    - cel:
        expression: >-
          device.driver == "dra.accelnode.io"
          {{- range $attribute, $value := $attributes }}
          && device.attributes["dra.accelnode.io"].{{ $attribute }} == {{ quote $value }}
          {{- end }}
{{- end }}
{{- end }}
