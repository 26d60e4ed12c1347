{{- if .Values.console.enabled }}
{{- $console := .Values.console }}
{{- $name := printf "%s-console" (include "aw-serve.name" .) }}
{{- $component := dict "app.kubernetes.io/component" "console" }}
{{- $labels := merge (include "aw-serve.labels" . | fromYaml) $component }}
{{- $selector := merge (include "aw-serve.releaseLabels" . | fromYaml) $component }}

{{- /* Its pod is a replica's, with the users file and without the providers' and tools' secrets. */}}
{{- $values := deepCopy .Values }}
{{- include "aw-serve.dropReplicaSecrets" (dict "values" $values "own" $console) }}
{{- $_ := set $values "resources" $console.resources }}
{{- $_ := set $values.env "AW_SERVE_CONSOLE" "0.0.0.0:8080" }}
{{- $_ := set $values.env "AW_SERVE_CONSOLE_USERS" "/etc/aw-serve-console/users.yaml" }}
{{- $users := dict "secretName" $console.usersSecret.name "defaultMode" 288 "items" (list (dict "key" $console.usersSecret.key "path" "users.yaml")) }}
{{- $_ := set $values "extraVolumes" (append $values.extraVolumes (dict "name" "users" "secret" $users)) }}
{{- $_ := set $values "extraVolumeMounts" (append $values.extraVolumeMounts (dict "name" "users" "mountPath" "/etc/aw-serve-console" "readOnly" true)) }}
{{- if $console.nats }}
  {{- /* None of the replicas' identity is kept: with two, NATS would choose. */}}
  {{- $shared := omit $values.nats "user" "passwordSecret" "tokenSecret" "credsSecret" "nkeySecret" }}
  {{- $_ := set $values "nats" (merge (deepCopy $console.nats) $shared) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  replicas: {{ $console.replicas }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (deepCopy $selector) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/packs: {{ include "aw-serve.packsChecksum" . | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      # The pause before the stop, the drain, and 10 s to answer what is left and close.
      terminationGracePeriodSeconds: {{ add 5 .Values.drainSeconds 10 }}
      {{- include "aw-serve.pod" (dict "root" (dict "Values" $values "Release" .Release "Chart" .Chart) "withPacks" true) | nindent 6 }}
          args: [console]
          # Requests keep coming until the pod has left every proxy's endpoints. The `sleep` action needs Kubernetes 1.30.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          ports:
            - name: web
              containerPort: 8080
          startupProbe:
            httpGet: {path: /healthz, port: web}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: web}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector: {{- toYaml $selector | nindent 4 }}
  ports:
    - name: web
      port: 8080
      targetPort: web
{{- if and .Values.networkPolicy.enabled .Values.networkPolicy.consoleFrom }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{- toYaml .Values.networkPolicy.consoleFrom | nindent 8 }}
      ports:
        - {port: 8080, protocol: TCP}
{{- end }}
{{- end }}
