{{- $names := include "aw-serve.packConfigMaps" . | fromJson }}
{{- range $pack, $files := .Values.packs.inline }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ get $names $pack }}
  labels: {{- include "aw-serve.labels" $ | nindent 4 }}
immutable: true
data:
  {{- range $file, $text := $files }}
  {{ include "aw-serve.packKey" $file | quote }}: {{ quote $text }}
  {{- end }}
{{- end }}
