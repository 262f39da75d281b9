# A small toolcell on one node, with a Redis, a volume for files and a Jaeger of its own.
redis:
  trial: {enabled: true}
store:
  trial: {enabled: true}
jaeger:
  url: http://localhost:16686
  trial: {enabled: true}
api:
  replicas: 1
orchestrator:
  replicas: 1
worker:
  replicas: 1
  engine: {memory: 2Gi, cpuRequest: 0.25, storage: 10Gi}
