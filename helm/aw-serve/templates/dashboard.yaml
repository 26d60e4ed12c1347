{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "aw-serve.name" . }}-dashboard
  labels: {{- merge (include "aw-serve.labels" . | fromYaml) .Values.dashboard.labels | toYaml | nindent 4 }}
data:
  aw-serve.json: | {{- .Files.Get "dashboards/aw-serve.json" | trim | nindent 4 }}
{{- end }}
