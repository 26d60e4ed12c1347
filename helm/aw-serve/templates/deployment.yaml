{{- include "aw-serve.validate" . -}}
{{- $values := deepCopy .Values }}
{{- if .Values.notify }}
  {{- $_ := set $values.env "AW_SERVE_NOTIFY" "/etc/aw-serve-notify/notify.yaml" }}
  {{- $file := dict "name" (printf "%s-notify" (include "aw-serve.name" .)) }}
  {{- $_ := set $values "extraVolumes" (append $values.extraVolumes (dict "name" "notify" "configMap" $file)) }}
  {{- $_ := set $values "extraVolumeMounts" (append $values.extraVolumeMounts (dict "name" "notify" "mountPath" "/etc/aw-serve-notify" "readOnly" true)) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "aw-serve.name" . }}
  labels: {{- include "aw-serve.labels" . | nindent 4 }}
spec:
  {{- if not .Values.keda.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    {{- if include "aw-serve.hasRedis" . }}
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 25%
    {{- else }}
    # With no shared ledger, a new pod stays unready until the old one has gone.
    type: Recreate
    {{- end }}
  selector:
    matchLabels: {{- include "aw-serve.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "aw-serve.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/packs: {{ include "aw-serve.packsChecksum" . | quote }}
        {{- with .Values.notify }}
        checksum/notify: {{ toJson . | sha256sum | quote }}
        {{- end }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds .Values.longestWriteSeconds 20 }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- include "aw-serve.pod" (dict "root" (dict "Values" $values "Release" .Release "Chart" .Chart) "withPacks" true) | nindent 6 }}
          ports:
            - name: http
              containerPort: 9464
          # Not /readyz: a restart mends neither a server that is away nor a pack that won't load.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # It makes round trips to NATS and Redis, and may take 3 s.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
