{{- /* A template, because helm never upgrades what is in a chart's crds/ directory. */ -}}
{{- if .Values.crds.install }}
{{- $crd := .Files.Get "files/podusagemonitor.yaml" }}
{{- if .Values.crds.keep }}
{{- $crd = merge (fromYaml $crd) (dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep"))) | toYaml }}
{{- end }}
{{- $crd }}
{{- end }}
