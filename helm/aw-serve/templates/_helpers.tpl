{{/* At most 54 characters, since KEDA puts keda-hpa- before it. */}}
{{- define "aw-serve.name" -}}
{{- $name := ternary .Release.Name (printf "%s-aw-serve" .Release.Name) (contains "aw-serve" .Release.Name) -}}
{{- $name | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{- define "aw-serve.releaseLabels" -}}
app.kubernetes.io/name: aw-serve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The replicas, and not the console or the setup hook's pod. */}}
{{- define "aw-serve.selector" -}}
{{ include "aw-serve.releaseLabels" . }}
app.kubernetes.io/component: worker
{{- end }}

{{- define "aw-serve.labels" -}}
{{ include "aw-serve.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "aw-serve.scalesToZero" -}}
{{- if and .Values.keda.enabled (eq (int .Values.keda.minReplicas) 0) }}true{{ end -}}
{{- end }}

{{- define "aw-serve.hasRedis" -}}
{{- if or .Values.redis.url .Values.redis.urlSecret }}true{{ end -}}
{{- end }}

{{/* The rules that span several values. values.schema.json has the rest. */}}
{{- define "aw-serve.validate" -}}
{{- $keda := .Values.keda -}}
{{- $most := ternary $keda.maxReplicas .Values.replicas $keda.enabled | int -}}
{{- if and (gt $most 1) (not (include "aw-serve.hasRedis" .)) -}}
  {{- fail (printf "%s is %d, and more than one replica needs a shared ledger: set redis.url or redis.urlSecret" (ternary "keda.maxReplicas" "replicas" $keda.enabled) $most) -}}
{{- end -}}
{{- if not (or .Values.nats.url .Values.nats.urlSecret) -}}
  {{- fail "set nats.url or nats.urlSecret" -}}
{{- end -}}
{{- range $server := list "nats" "redis" -}}
  {{- if regexMatch "@|[?&]password=" (get $.Values $server).url -}}
    {{- fail (printf "%s.url holds credentials: put it in a Secret, and set %s.urlSecret" $server $server) -}}
  {{- end -}}
{{- end -}}
{{- range $name, $_ := .Values.env -}}
  {{- if regexMatch "(_API_KEY|_PASSWORD|_TOKEN)$" $name -}}
    {{- fail (printf "env.%s is a secret: refer to it from secretEnv" $name) -}}
  {{- end -}}
{{- end -}}
{{- if $keda.enabled -}}
  {{- if not .Values.nats.jetstream }}{{ fail "keda scales by the stream's backlog, so it needs nats.jetstream" }}{{ end -}}
  {{- if not $keda.monitoringEndpoint }}{{ fail "set keda.monitoringEndpoint to NATS' monitoring host:port" }}{{ end -}}
  {{- if gt (int $keda.minReplicas) $most }}{{ fail "keda.minReplicas is above keda.maxReplicas" }}{{ end -}}
{{- end -}}
{{- if .Values.console.enabled -}}
  {{- if not (include "aw-serve.hasRedis" .) }}{{ fail "the console reads the ledger: set redis.url or redis.urlSecret" }}{{ end -}}
  {{- if not .Values.console.usersSecret }}{{ fail "set console.usersSecret to the file that `aw-serve console add-user` writes" }}{{ end -}}
{{- end -}}
{{- if and .Values.alerts.enabled (not .Values.serviceMonitor.enabled) -}}
  {{- fail "alerts select by the ServiceMonitor's labels, so they need serviceMonitor.enabled" -}}
{{- end -}}
{{- range $pack, $_ := .Values.packs.inline -}}
  {{- if hasKey $.Values.packs.configMaps $pack -}}
    {{- fail (printf "the pack %s is in both packs.inline and packs.configMaps" $pack) -}}
  {{- end -}}
{{- end -}}
{{- end }}
