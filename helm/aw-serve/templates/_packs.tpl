{{- define "aw-serve.packsFolder" -}}
{{- with .Values.packs -}}
{{- if .imagePath }}{{ clean .imagePath }}{{ else if or .inline .configMaps }}/packs{{ end -}}
{{- end -}}
{{- end }}

{{/* Pack name -> ConfigMap name. An inline pack's is named by its content, so its files never change under a running pod. */}}
{{- define "aw-serve.packConfigMaps" -}}
{{- $names := deepCopy .Values.packs.configMaps -}}
{{- range $pack, $files := .Values.packs.inline -}}
  {{- $_ := set $names $pack (printf "%s-%s-%s" (include "aw-serve.name" $) $pack (toJson $files | sha256sum | trunc 10)) -}}
{{- end -}}
{{- toJson $names -}}
{{- end }}

{{/* lookup finds nothing under `helm template`. */}}
{{- define "aw-serve.packsChecksum" -}}
{{- $contents := deepCopy .Values.packs.inline -}}
{{- range $pack, $name := .Values.packs.configMaps -}}
  {{- $_ := set $contents $pack (pick (lookup "v1" "ConfigMap" $.Release.Namespace $name) "data" "binaryData") -}}
{{- end -}}
{{- toJson $contents | sha256sum -}}
{{- end }}

{{/* A ConfigMap's key can have no slash. */}}
{{- define "aw-serve.packKey" -}}
{{- if contains "/" . }}{{ printf "%s.%s" (sha256sum . | trunc 10) (base .) }}{{ else }}{{ . }}{{ end -}}
{{- end }}
