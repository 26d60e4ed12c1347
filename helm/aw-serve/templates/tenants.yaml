{{- with .Values.tenants.inline }}
{{- if $.Values.tenants.configMap }}{{ fail "Set tenants.inline or tenants.configMap, not both" }}{{ end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "aw-serve.tenantsConfigMap" $ }}
  labels: {{- include "aw-serve.labels" $ | nindent 4 }}
data:
  tenants.yaml: {{ toPrettyJson . | quote }}
{{- end }}
