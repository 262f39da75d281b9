# docs/kubernetes.md explains these. The image, Redis, the store and a token have no default.

# Built from toolcell's Dockerfile, such as registry.example.com/toolcell:0.1.0.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []  # Names of Secrets.

# Choose one of url, existingSecret and trial.
redis:
  url: ""             # Any form of TOOLCELL_REDIS_URL, redis+sentinel:// too.
  existingSecret: ""  # Has that URL under the key `url`.
  trial:              # One Redis on one volume, with no replica.
    enabled: false
    password: ""
    image: redis:8-alpine
    memory: 1Gi       # Its maxmemory is half of this, since a rewrite of its log can double what it holds.
    storage: 8Gi
    storageClass: ""

# Choose one of url, existingClaim and trial.
store:
  url: ""             # Such as s3://bucket/toolcell.
  secrets: {}         # Its variables, such as AWS_ACCESS_KEY_ID. Every role gets them.
  existingSecret: ""  # Has more of those.
  existingClaim: ""   # A ReadWriteMany volume.
  trial:              # One ReadWriteOnce volume, so all pods run on one node.
    enabled: false
    storage: 10Gi
    storageClass: ""

jaeger:
  url: ""             # Where a browser finds Jaeger, for links to traces.
  trial:              # Keeps traces in memory.
    enabled: false
    image: jaegertracing/jaeger:2.23.0
    memory: 1Gi

# For every role, as in toolcell.toml: {retention_seconds: 86400, ceiling: {memory: 2GB}}.
settings: {}
# For every role, so nothing secret: {OTEL_EXPORTER_OTLP_ENDPOINT: "http://collector:4318"}.
# Here and in a role's own `env`, a value can also be a `valueFrom`: {NAME: {secretKeyRef: {name: a, key: b}}}.
env: {}

api:
  tokens: {}          # By tenant.
  existingSecret: ""  # Has more of those, with a key for each tenant.
  tokenFileSecret: "" # Has a tokens.toml, for named tokens. A change to it needs no restart.
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}
  ingress:
    enabled: false
    host: ""
    tlsSecret: ""
    className: ""
    annotations: {}
  # Each role has the rest of these.
  env: {}
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  serviceAccountAnnotations: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

orchestrator:
  secrets: {}         # The providers' keys, such as GOOGLE_API_KEY.
  existingSecret: ""  # Has more of those.
  replicas: 2         # With autoscaling, the least.
  concurrency: 32
  autoscaling: {enabled: false, maxReplicas: 8, queueAgeSeconds: 5}
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 2Gi}
  env: {}
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  serviceAccountAnnotations: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

worker:
  secrets: {}         # For tools, by the name that they ask for.
  existingSecret: ""  # Has more of those.
  replicas: 2         # With autoscaling, the least.
  concurrency: 0      # 0 is twice the engine's cores, and at least 8.
  autoscaling: {enabled: false, maxReplicas: 10, queueAgeSeconds: 5}
  resources:          # Of the worker's own process.
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
  engine:             # A PRIVILEGED container. All of this worker's sandboxes run within its limits.
    image: docker:28-dind
    memory: 8Gi       # Reserved in full. The worker starts only what fits.
    cpu: 2            # The limit, in cores.
    cpuRequest: 1
    storage: 15Gi     # Of the node's disk, for images. A pod that uses more is evicted.
    args: []          # For dockerd, such as --registry-mirror=https://mirror.example.com.
    preload: {}       # A volume. Each *.tar in it, from `docker save`, is loaded before the worker starts.
  env: {}
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  serviceAccountAnnotations: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

networkPolicy:
  enabled: true
  # Who may reach the API, as a NetworkPolicy's peers. The default is the pods of this namespace.
  apiFrom: [{podSelector: {}}]
  # Who may read the queues' ages.
  scalerFrom: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: keda}}}]
  # Orchestrators and workers can reach public addresses, and so can the API if the store is a URL.
  internet: true
  # A NetworkPolicy's egress rules, for whatever has a private address.
  egress:
    all: []           # Redis and its Sentinels, the store, a collector of traces.
    orchestrator: []  # A server of models.
    worker: []        # A registry, a package index, and the setting `private_hosts`.
