# toolcell on one machine. docs/deploying.md explains the files of variables that go beside this one:
# .env (credentials), toolcell.env (settings), models.env (providers' keys) and secrets.env (for tools).
#
#   docker compose up --detach --scale worker=4

name: toolcell

x-environment: &environment
  TOOLCELL_REDIS_URL: redis://:${TOOLCELL_COMPOSE_REDIS_PASSWORD:?Put one in .env, as docs/deploying.md shows}@redis:6379/0
  TOOLCELL_JAEGER_URL: http://127.0.0.1:${TOOLCELL_COMPOSE_JAEGER_PORT:-16686}
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://jaeger:4318/v1/traces

x-service: &service
  image: ${TOOLCELL_COMPOSE_IMAGE:-toolcell}
  # Large values leave Redis only for a store that is named. Under `environment`, this would override toolcell.env.
  entrypoint: [sh, -c, 'TOOLCELL_STORE=$${TOOLCELL_STORE:-/data/store} exec toolcell "$$@"', toolcell]
  env_file:
    - &settings { path: toolcell.env, required: false }
  volumes:
    - files:/data
    - /tmp
  # The user is root, which owns Docker's socket on every system, but it keeps none of root's powers.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  read_only: true
  depends_on:
    redis: { condition: service_healthy }
  healthcheck:
    test: [CMD, toolcell, health]
    interval: 10s
    timeout: 20s
    start_period: 60s
  stop_grace_period: 170s # So that running calls can finish, and a worker can save its sessions.
  restart: unless-stopped

services:
  redis:
    image: ${TOOLCELL_COMPOSE_REDIS_IMAGE:-redis:8-alpine}
    # An accepted job is never lost only if Redis keeps every write that it acknowledges.
    command: >
      redis-server --dir /data --appendonly yes --appendfsync always
      --maxmemory ${TOOLCELL_COMPOSE_REDIS_MEMORY:-2gb} --maxmemory-policy noeviction
      --requirepass ${TOOLCELL_COMPOSE_REDIS_PASSWORD}
    environment:
      REDISCLI_AUTH: ${TOOLCELL_COMPOSE_REDIS_PASSWORD}
    ports: ["127.0.0.1:${TOOLCELL_COMPOSE_REDIS_PORT:-6379}:6379"]
    volumes: ["ledger:/data"]
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 2s
      start_period: 5m # It replays its log first.
    restart: unless-stopped

  jaeger:
    image: ${TOOLCELL_COMPOSE_JAEGER_IMAGE:-jaegertracing/jaeger:2.23.0}
    ports: ["127.0.0.1:${TOOLCELL_COMPOSE_JAEGER_PORT:-16686}:16686"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:16686/"]
      interval: 10s
    restart: unless-stopped

  orchestrator:
    <<: *service
    command: [orchestrator]
    environment: *environment
    env_file:
      - *settings
      - { path: models.env, required: false }

  worker:
    <<: *service
    build: # Once, for all three services.
      context: .
      args:
        PACKAGES: ${TOOLCELL_COMPOSE_PACKAGES:-}
    command: [worker]
    environment: *environment
    env_file:
      - *settings
      - { path: secrets.env, required: false }
    volumes:
      - files:/data
      - /tmp
      # Sandboxes are this engine's containers. Whoever controls a worker controls the machine.
      - ${TOOLCELL_COMPOSE_DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock

  api:
    <<: *service
    command: [serve, --host, 0.0.0.0, --port, "8700"]
    environment:
      <<: *environment
      TOOLCELL_API_TOKENS__DEFAULT: ${TOOLCELL_COMPOSE_API_TOKEN:?Put one in .env, as docs/deploying.md shows}
    ports: ["127.0.0.1:${TOOLCELL_COMPOSE_API_PORT:-8700}:8700"]
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8700/health')"]
      interval: 10s
      start_period: 60s

volumes:
  ledger:
  files:
