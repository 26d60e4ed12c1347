# Values that turn on every part of the chart. The tests and scripts/check-chart use them.
image: {repository: team/aw-serve, tag: "1.2", pullSecrets: [pull]}
replicas: 3
concurrency: 100000
leaseSeconds: 7.5
drainSeconds: 40
longestWriteSeconds: 120
nats:
  urlSecret: {name: nats, key: url}
  user: worker
  passwordSecret: {name: nats, key: password}
  tokenSecret: {name: nats, key: token}
  credsSecret: {name: nats, key: worker.creds}
  nkeySecret: {name: nats, key: worker.nk}
  caSecret: {name: nats-tls, key: ca.crt}
  certSecret: {name: nats-tls, key: tls.crt}
  keySecret: {name: nats-tls, key: tls.key}
  subjects: [batch.agentic, batch]
  stream: batch
  consumer: batch-workers
  streamReplicas: 3
  resultsStream: batch-results
  auditStream: batch-audit
redis:
  urlSecret: {name: redis, key: url}
  passwordSecret: {name: redis, key: password}
  caSecret: {name: redis-tls, key: ca.crt}
  certSecret: {name: redis-tls, key: tls.crt}
  keySecret: {name: redis-tls, key: tls.key}
  sentinels: ["sentinel-0:26379", "sentinel-1:26379"]
  sentinelPasswordSecret: {name: redis, key: sentinel}
  prefix: batch
database:
  urlSecret: {name: database, key: url}
packs:
  inline:
    echo:
      echo.yaml: |
        system_prompt: You greet.
        llm: {provider: mock, script: [{text: Hello}]}
  configMaps: {calculator: calculator-pack}
tenants:
  inline:
    default: {max_queued: 1000000}
    tenants: {acme: {weight: 2.5, max_concurrency: 50, max_queued: null}}
env: {AW_SERVE_SESSION_TTL_SECONDS: 2592000, AW_SERVE_TRACING: false, AW_SERVE_DEDUP: key}
credentials:
  tenants:
    acme: {main: {name: acme-keys, key: openai}}
secretEnv:
  OPENAI_API_KEY: {name: providers, key: openai}
envFrom: [{secretRef: {name: tools}}]
console:
  enabled: true
  replicas: 2
  usersSecret: {name: console, key: users}
  nats: {user: operator, passwordSecret: {name: console, key: password}}
keda: {enabled: true, minReplicas: 0, maxReplicas: 5, monitoringEndpoint: "nats.nats.svc:8222"}
serviceMonitor: {enabled: true, labels: {release: prometheus}}
alerts: {enabled: true, labels: {release: prometheus}}
dashboard: {enabled: true}
networkPolicy:
  enabled: true
  metricsFrom: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
  consoleFrom: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ingress}}}]
  egress: [{ports: [{port: 4222}, {port: 6379}, {port: 443}]}]
serviceAccountName: worker
podAnnotations: {team: agents}
podLabels: {tier: batch}
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{key: batch, operator: Exists}]
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector: {matchLabels: {tier: batch}}
extraVolumes: [{name: cache, emptyDir: {}}]
extraVolumeMounts: [{name: cache, mountPath: /cache}]
