{{- if or (include "aw-serve.scalesToZero" .) .Values.database.urlSecret }}
{{- $values := deepCopy .Values }}
{{- include "aw-serve.dropReplicaSecrets" (dict "values" $values "own" (default dict .Values.setup)) }}
# KEDA starts the first pod by the consumer's lag, so the consumer must exist before any pod does.
# A database is migrated before the first new pod starts, so that a migration which fails stops the rollout.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "aw-serve.name" . }}-setup
  labels: {{- include "aw-serve.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade,pre-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 4
  activeDeadlineSeconds: 240
  template:
    metadata:
      {{- $labels := set (include "aw-serve.releaseLabels" . | fromYaml) "app.kubernetes.io/component" "setup" }}
      labels: {{- merge $labels .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      restartPolicy: Never
      {{- include "aw-serve.pod" (dict "root" (dict "Values" $values "Release" .Release "Chart" .Chart) "withPacks" false) | nindent 6 }}
          args: [setup]
{{- end }}
