{{- if .Values.alerts.enabled }}
{{- $name := include "aw-serve.name" . }}
{{- /* The Prometheus Operator names the job after the Service. */}}
{{- $ours := printf "namespace=%q, job=%q" .Release.Namespace $name }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- merge (include "aw-serve.labels" . | fromYaml) .Values.alerts.labels | toYaml | nindent 4 }}
spec:
  groups:
    - name: {{ $name }}
      rules:
        {{- if not (include "aw-serve.scalesToZero" .) }}
        - alert: AwServeDown
          expr: absent(up{ {{- $ours -}} }) or max by (namespace, job) (up{ {{- $ours -}} }) == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No replica of {{ $name }} can be scraped.
            description: Look at its pods' events and logs.
        {{- end }}
        - alert: AwServeLedgerErrors
          expr: sum by (namespace, job) (rate(aw_ledger_errors_total{ {{- $ours -}} }[2m])) > 0
          for: 3m
          labels: {severity: critical}
          annotations:
            summary: Calls to Redis keep failing.
            description: Run `aw-serve status`.
        - alert: AwServeRecordBehind
          expr: max by (namespace, job) (aw_record_lag_seconds{ {{- $ours -}} }) > 300
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: The database is behind, and Redis grows until it catches up.
            description: Run `aw-serve status`.
        - alert: AwServeFailures
          expr: >-
            sum by (namespace, job) (rate(aw_dispatches_total{ {{- $ours }}, outcome=~"invoke_failed|invalid_output|timeout|overloaded"}[5m]))
            / sum by (namespace, job) (rate(aw_dispatches_total{ {{- $ours }}, outcome!~"set_aside|timer"}[5m]))
            > {{ .Values.alerts.failureRatio }}
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ "{{ $value | humanizePercentage }}" }} of dispatches fail."
            description: Each dispatch's log line has its outcome and the detail.
        - alert: AwServeSlowQueue
          expr: >-
            histogram_quantile(0.95, sum by (namespace, job, le) (rate(aw_queue_wait_seconds_bucket{ {{- $ours -}} }[5m])))
            > {{ .Values.alerts.queueWaitSeconds }}
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: One request in 20 waits over {{ .Values.alerts.queueWaitSeconds }} s for its turn to start.
            description: Run `aw-serve status`. Unless a tenant is at its limit, add replicas or raise the concurrency.
        - alert: AwServeTenantsFileRefused
          expr: max by (namespace, job) (aw_tenants_file_refused{ {{- $ours -}} }) > 0
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: The tenants file was refused. Running replicas keep the last good one, but none can start.
            description: The replicas' logs have the fault, and so has `aw-serve check`.
        - alert: AwServeDeadLetters
          expr: sum by (namespace, job, reason) (increase(aw_dead_letters_total{ {{- $ours -}} }[15m])) > 0
          labels: {severity: warning}
          annotations:
            summary: Requests were given up on as {{ "{{ $labels.reason }}" }}.
            description: Run `aw-serve dead list`.
        - alert: AwServeNeedsReconciliation
          expr: sum by (namespace, job) (increase(aw_parks_total{ {{- $ours }}, reason="needs_reconciliation"}[15m])) > 0
          labels: {severity: warning}
          annotations:
            summary: A write tool's outcome is unknown, and its conversation waits for a person.
            description: Run `aw-serve runs list --parked`.
        - alert: AwServeCrashes
          expr: sum by (namespace, job) (increase(aw_recoveries_total{ {{- $ours }}, cause="crash"}[15m])) > 0
          labels: {severity: info}
          annotations:
            summary: Runs were taken over from a replica that didn't drain.
            description: Look for pods that ran out of memory or outlived their grace period.
{{- end }}
