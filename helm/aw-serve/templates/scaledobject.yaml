{{- if .Values.keda.enabled }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "aw-serve.name" . }}
  labels: {{- include "aw-serve.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ include "aw-serve.name" . }}
  minReplicaCount: {{ .Values.keda.minReplicas }}
  maxReplicaCount: {{ .Values.keda.maxReplicas }}
  {{- if include "aw-serve.scalesToZero" . }}
  pollingInterval: 2
  cooldownPeriod: {{ int .Values.keda.cooldownSeconds }}
  {{- end }}
  triggers:
    - type: nats-jetstream
      metadata:
        natsServerMonitoringEndpoint: {{ quote .Values.keda.monitoringEndpoint }}
        useHttps: {{ quote .Values.keda.useHttps }}
        account: {{ quote .Values.keda.account }}
        {{- with .Values.keda.accountID }}
        accountID: {{ quote . }}
        {{- end }}
        stream: {{ quote .Values.nats.stream }}
        consumer: {{ quote .Values.nats.consumer }}
        lagThreshold: {{ int .Values.keda.lagThreshold | quote }}
        # KEDA wakes on a lag above this, and one request must be enough.
        activationLagThreshold: "0"
{{- end }}
