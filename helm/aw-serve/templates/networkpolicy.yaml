{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "aw-serve.name" . }}
  labels: {{- include "aw-serve.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "aw-serve.releaseLabels" . | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  {{- with $policy.metricsFrom }}
  ingress:
    - from: {{- toYaml . | nindent 8 }}
      ports:
        - {port: 9464, protocol: TCP}
  {{- end }}
  {{- with $policy.egress }}
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
