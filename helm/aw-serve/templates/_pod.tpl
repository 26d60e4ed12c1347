{{/* Variable -> the Secret key that is mounted as its file. */}}
{{- define "aw-serve.secretFiles" -}}
{{- $files := dict -}}
{{- range $server := list "nats" "redis" -}}
  {{- range $part := list "creds" "nkey" "ca" "cert" "key" -}}
    {{- with get (get $.Values $server) (printf "%sSecret" $part) -}}
      {{- $_ := set $files (printf "AW_SERVE_%s_%s_FILE" $server $part | upper) (merge (dict "path" (printf "%s-%s" $server $part)) .) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range $part := list "password" "sentinelPassword" -}}
  {{- with get $.Values.redis (printf "%sSecret" $part) -}}
    {{- $_ := set $files (printf "AW_SERVE_REDIS_%s_FILE" (snakecase $part) | upper) (merge (dict "path" (printf "redis-%s" (kebabcase $part))) .) -}}
  {{- end -}}
{{- end -}}
{{- toJson $files -}}
{{- end }}

{{- define "aw-serve.tenantsConfigMap" -}}
{{- if .Values.tenants.inline }}{{ include "aw-serve.name" . }}-tenants{{ else }}{{ .Values.tenants.configMap }}{{ end -}}
{{- end }}

{{/* Path in AW_SERVE_CREDENTIALS_DIR -> the Secret key that is mounted there. */}}
{{- define "aw-serve.credentials" -}}
{{- $files := deepCopy .Values.credentials.shared -}}
{{- range $tenant, $keys := .Values.credentials.tenants -}}
  {{- if hasKey $.Values.credentials.shared $tenant -}}
    {{- fail (printf "credentials: %s is the name of both a tenant and a shared key" $tenant) -}}
  {{- end -}}
  {{- range $ref, $secret := $keys }}{{ $_ := set $files (printf "%s/%s" $tenant $ref) $secret }}{{ end -}}
{{- end -}}
{{- toJson $files -}}
{{- end }}

{{/* Takes `root`, and `packs`, `tenants` and `credentials`: each a path or nothing. */}}
{{- define "aw-serve.env" -}}
{{- $values := .root.Values -}}
{{- $nats := $values.nats -}}
{{- $redis := $values.redis -}}
{{- $plain := dict
  "GREENTIC_EVENTS_NATS_URL" $nats.url
  "GREENTIC_AW_JETSTREAM" (ternary "on" "off" $nats.jetstream)
  "AW_SERVE_NATS_USER" $nats.user
  "AW_SERVE_SUBJECTS" (join "," $nats.subjects)
  "AW_SERVE_STREAM" $nats.stream
  "AW_SERVE_CONSUMER" $nats.consumer
  "AW_SERVE_STREAM_REPLICAS" (toString $nats.streamReplicas)
  "AW_SERVE_RESULTS_STREAM" $nats.resultsStream
  "AW_SERVE_AUDIT_STREAM" $nats.auditStream
  "GREENTIC_AW_REDIS_URL" $redis.url
  "AW_SERVE_REDIS_CLUSTER" (ternary "on" "off" $redis.cluster)
  "AW_SERVE_REDIS_SENTINELS" (join "," $redis.sentinels)
  "AW_SERVE_REDIS_PREFIX" $redis.prefix
  "AW_SERVE_PACKS" .packs
  "GREENTIC_AW_WARM_PACKS" (join "," $values.packs.warm)
  "AW_SERVE_REQUIRE_WARM" (ternary "on" "off" $values.packs.requireWarm)
  "AW_SERVE_HTTP" "0.0.0.0:9464"
  "AW_SERVE_CONCURRENCY" (toString $values.concurrency)
  "AW_SERVE_FAIR" (ternary "on" "off" $values.fair)
  "AW_SERVE_TENANTS" .tenants
  "AW_SERVE_CONSOLE_URL" $values.consoleUrl
  "AW_SERVE_LEASE_SECONDS" (toString $values.leaseSeconds)
  "AW_SERVE_DRAIN_SECONDS" (toString $values.drainSeconds)
-}}
{{- $secret := dict
  "GREENTIC_EVENTS_NATS_URL" $nats.urlSecret
  "AW_SERVE_NATS_PASSWORD" $nats.passwordSecret
  "AW_SERVE_NATS_TOKEN" $nats.tokenSecret
  "GREENTIC_AW_REDIS_URL" $redis.urlSecret
  "AW_SERVE_DATABASE_URL" $values.database.urlSecret
-}}
{{- range $name, $file := include "aw-serve.secretFiles" .root | fromJson -}}
  {{- $_ := set $plain $name (printf "/etc/aw-serve/%s" $file.path) -}}
{{- end -}}
{{- with .credentials }}{{ $_ := set $plain "AW_SERVE_CREDENTIALS_DIR" . }}{{ end -}}
{{- range $name := concat (keys $values.env) (keys $values.secretEnv) -}}
  {{- if or (hasKey $plain $name) (hasKey $secret $name) -}}
    {{- fail (printf "%s has a value of its own in this chart: set that, not env or secretEnv" $name) -}}
  {{- end -}}
{{- end -}}
{{- range $name, $value := $values.env -}}
  {{- /* toString would write a large number with an exponent. */ -}}
  {{- $_ := set $plain $name (ternary $value (toJson $value) (kindIs "string" $value)) -}}
{{- end -}}
{{- $secret = merge $secret $values.secretEnv -}}
{{- range $name, $ref := $secret }}
{{- if $ref }}
- name: {{ $name | quote }}
  valueFrom:
    secretKeyRef: {{ toJson $ref }}
{{- end }}
{{- end }}
{{- range $name, $value := $plain }}
{{- if and $value (not (get $secret $name)) }}
- name: {{ $name | quote }}
  value: {{ $value | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* Removes from `values`, a copy, all that may hold a provider's or a tool's secret. `own` has what the pod gets instead. */}}
{{- define "aw-serve.dropReplicaSecrets" -}}
{{- $_ := set .values "secretEnv" (default dict .own.secretEnv) -}}
{{- $_ := set .values "envFrom" list -}}
{{- $_ := set .values "credentials" (dict "tenants" dict "shared" dict) -}}
{{- $_ := unset .values.env "AW_SERVE_CREDENTIALS_DIR" -}}
{{- $_ := set .values "serviceAccountName" .own.serviceAccountName -}}
{{- $_ := set .values "extraVolumes" (default list .own.extraVolumes) -}}
{{- $_ := set .values "extraVolumeMounts" (default list .own.extraVolumeMounts) -}}
{{- end }}

{{/* A pod's spec, ending inside its container. Takes `root`, and `withPacks`: a hook runs before the ConfigMaps exist. */}}
{{- define "aw-serve.pod" -}}
{{- $values := .root.Values -}}
{{- $folder := ternary (include "aw-serve.packsFolder" .root) "" .withPacks -}}
{{- $packs := ternary (include "aw-serve.packConfigMaps" .root | fromJson) dict .withPacks -}}
{{- $tenants := ternary (include "aw-serve.tenantsConfigMap" .root) "" .withPacks -}}
{{- $files := include "aw-serve.secretFiles" .root | fromJson -}}
{{- $keys := include "aw-serve.credentials" .root | fromJson -}}
# Always named: the API server keeps the last name when the field is dropped, as a rollback would do.
serviceAccountName: {{ default "default" $values.serviceAccountName | quote }}
automountServiceAccountToken: false
# A Service named aw-serve would otherwise add AW_SERVE_* variables.
enableServiceLinks: false
# The pause container is then process 1, and reaps whatever tools and MCP servers leave behind.
shareProcessNamespace: true
securityContext: {{- toYaml $values.podSecurityContext | nindent 2 }}
{{- range $key := list "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $values $key }}
{{ $key }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
volumes:
  - name: tmp
    emptyDir: {}
  {{- with $files }}
  - name: secrets
    projected:
      defaultMode: 288 # 0440
      sources:
        {{- range . }}
        - secret:
            name: {{ quote .name }}
            items: [{{ toJson (pick . "key" "path") }}]
        {{- end }}
  {{- end }}
  {{- with $keys }}
  - name: credentials
    projected:
      defaultMode: 288 # 0440
      sources:
        {{- range $path, $secret := . }}
        - secret:
            name: {{ quote $secret.name }}
            optional: true
            items: [{{ toJson (dict "key" $secret.key "path" $path) }}]
        {{- end }}
  {{- end }}
  {{- range $pack, $name := $packs }}
  - name: pack-{{ $pack }}
    configMap:
      name: {{ quote $name }}
      {{- with get $values.packs.inline $pack }}
      items:
        {{- range $file, $_ := . }}
        - {{ toJson (dict "key" (include "aw-serve.packKey" $file) "path" $file) }}
        {{- end }}
      {{- end }}
  {{- end }}
  {{- with $tenants }}
  - name: tenants
    configMap:
      name: {{ quote . }}
  {{- end }}
  {{- with $values.extraVolumes }}{{ toYaml . | nindent 2 }}{{ end }}
containers:
  - name: aw-serve
    image: {{ printf "%s:%s" $values.image.repository (default .root.Chart.AppVersion $values.image.tag) | quote }}
    imagePullPolicy: {{ $values.image.pullPolicy }}
    securityContext: {{- toYaml $values.securityContext | nindent 6 }}
    resources: {{- toYaml $values.resources | nindent 6 }}
    terminationMessagePolicy: FallbackToLogsOnError
    env: {{- include "aw-serve.env" (dict "root" .root "packs" $folder "tenants" (and $tenants "/etc/aw-serve-tenants/tenants.yaml") "credentials" (and $keys "/etc/aw-serve-credentials")) | trim | nindent 6 }}
    {{- with $values.envFrom }}
    envFrom: {{- toYaml . | nindent 6 }}
    {{- end }}
    volumeMounts:
      - name: tmp
        mountPath: /tmp
      {{- if $files }}
      - name: secrets
        mountPath: /etc/aw-serve
        readOnly: true
      {{- end }}
      {{- if $keys }}
      - name: credentials
        mountPath: /etc/aw-serve-credentials
        readOnly: true
      {{- end }}
      {{- range $pack, $_ := $packs }}
      - name: pack-{{ $pack }}
        mountPath: {{ printf "%s/%s" $folder $pack | quote }}
        readOnly: true
      {{- end }}
      {{- if $tenants }}
      # The whole folder, since a file that is mounted by subPath never changes.
      - name: tenants
        mountPath: /etc/aw-serve-tenants
        readOnly: true
      {{- end }}
      {{- with $values.extraVolumeMounts }}{{ toYaml . | nindent 6 }}{{ end }}
{{- end }}
