{{- with .Values.notify }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "aw-serve.name" $ }}-notify
  labels: {{- include "aw-serve.labels" $ | nindent 4 }}
data:
  notify.yaml: {{ toPrettyJson . | quote }}
{{- end }}
