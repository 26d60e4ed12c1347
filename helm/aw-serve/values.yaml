# Each value that ends in `Secret` refers to one key of an existing Secret: {name: my-secret, key: my-key}.

image:
  # Build it from the Dockerfile, and push it to a registry of yours.
  repository: aw-serve
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# More than one needs Redis. Not used with KEDA.
replicas: 1
# Turns running at once in one replica.
concurrency: 256
# Tenants share the slots by weight. Off is plain stream order.
fair: true
# How soon a dead replica's work moves.
leaseSeconds: 15
# A pod's grace period is these two and 20 s more, for handing work back and closing.
drainSeconds: 25
# The largest limits.tool_timeout of any agent that has a write tool.
longestWriteSeconds: 30

nats:
  # With no credentials in it. urlSecret takes its place.
  url: nats://nats:4222
  urlSecret: {}
  user: ""
  passwordSecret: {}
  tokenSecret: {}
  # These five are mounted as files.
  credsSecret: {}
  nkeySecret: {}
  caSecret: {}
  certSecret: {}
  keySecret: {}

  jetstream: true
  # Each root R takes requests on R.request.v1.
  subjects: [greentic.agentic, agentic]
  stream: greentic-agentic
  consumer: agentic-workers
  streamReplicas: 1
  resultsStream: ""
  auditStream: ""

redis:
  # With no credentials in it. With neither url nor urlSecret, the ledger is in the pod's memory.
  url: ""
  urlSecret: {}
  # These five are mounted as files. Running pods read a new password.
  passwordSecret: {}
  sentinelPasswordSecret: {}
  caSecret: {}
  certSecret: {}
  keySecret: {}
  cluster: false
  # Each is host:port.
  sentinels: []
  prefix: aw

database:
  # A postgresql:// URL, for the record of every run. A hook migrates the database before each rollout.
  urlSecret: {}

# The three sources can be mixed. With none, the canned agent `greeter` is served.
packs:
  # Pack name -> file name -> text. A name may have folders, as in help/refunds.md.
  inline: {}
  # Pack name -> an existing ConfigMap, with a key for each file.
  configMaps: {}
  # The packs folder in your image.
  imagePath: ""
  # Loaded before a pod is ready.
  warm: ["*"]
  # A warm pack that won't load keeps the pod unready, so a bad release never replaces a good one.
  requireWarm: true

# Weights and limits, from one of these. Running pods read a change, so they don't roll.
tenants:
  # The file's content, such as {tenants: {acme: {weight: 3}}}.
  inline: {}
  # An existing ConfigMap with the key tenants.yaml.
  configMap: ""

# Receivers of notifications, such as [{url_env: SLACK_URL, events: [parked]}]. Their variables go in secretEnv.
notify: []
# The console's public address, for notifications' links and for single sign-on.
consoleUrl: ""

# Keys for agents that have llm.credential_ref, each as {name, key} of an existing Secret. Running pods read a new key.
credentials:
  # Tenant -> credential_ref -> its key. One whose Secret is missing doesn't keep a pod from starting.
  tenants: {}
  # credential_ref -> the key for tenants that have none of their own.
  shared: {}

# Other variables, as name -> value.
env: {}
# Provider keys and other secret variables, as name -> {name, key}. Only replicas get these, and envFrom.
secretEnv: {}
# As in a container's spec.
envFrom: []

# The web console and the HTTP API, as the Service NAME-console on port 8080. It needs Redis.
console:
  enabled: false
  replicas: 1
  # The file that `aw-serve console add-user` writes. Running pods read a change. Required.
  usersSecret: {}
  # The variables that the users file names, as name -> {name, key}.
  secretEnv: {}
  # Its own identity on NATS, in place of the replicas': any of user, urlSecret, passwordSecret, tokenSecret,
  # credsSecret, nkeySecret, certSecret and keySecret.
  nats: {}
  # The console gets none of the replicas' own three, which may carry a provider's key.
  serviceAccountName: default
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests:
      cpu: 50m
      memory: 128Mi
    limits:
      memory: 1Gi

keda:
  enabled: false
  # With 0, a hook runs `aw-serve setup` and KEDA polls every 2 s.
  minReplicas: 1
  maxReplicas: 10
  # Requests for each replica, waiting and in progress together.
  lagThreshold: 100
  # Idle time before scaling to zero.
  cooldownSeconds: 300
  # NATS' monitoring port as KEDA's own pod reaches it, such as nats-headless.nats.svc:8222. Required.
  monitoringEndpoint: ""
  useHttps: false
  account: $G
  # The account's id, where that isn't its name: with an operator and JWTs, its public key.
  accountID: ""

# The hook for a database, and for keda.minReplicas 0. Like the console, it has these three of its own.
setup:
  serviceAccountName: default
  extraVolumes: []
  extraVolumeMounts: []

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# A PrometheusRule. It needs the ServiceMonitor.
alerts:
  enabled: false
  labels: {}
  failureRatio: 0.05
  queueWaitSeconds: 10

# A ConfigMap for Grafana's sidecar. One serves every release.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

networkPolicy:
  enabled: false
  # Peers that may reach the HTTP port, such as Prometheus. Empty: none.
  metricsFrom: []
  # Peers that may reach the console, such as an ingress controller. Empty: none.
  consoleFrom: []
  # Rules for NATS, Redis, model providers and whatever tools call; DNS is added. Empty: no limit.
  egress: []

resources:
  requests:
    cpu: 250m
    memory: 256Mi
  limits:
    memory: 1Gi

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  # Lets the process read the mounted secrets.
  fsGroup: 10001
  seccompProfile:
    type: RuntimeDefault

securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

# An existing ServiceAccount for the replicas. Its API token isn't mounted.
serviceAccountName: default
priorityClassName: ""
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
# Only for the replicas.
extraVolumes: []
extraVolumeMounts: []
