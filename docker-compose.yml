# `docker compose up` serves the API at 127.0.0.1:8000 and :50051, a dashboard at :3000 and traces at :16686.
# See docs/deployment.md. A variable with no value here is taken from your shell or from .env, if it is set there.

x-farspan: &farspan
  build: .
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - cache:/cache
    - secrets:/run/farspan:ro
  depends_on:
    secrets: {condition: service_completed_successfully}

x-environment: &environment
  FARSPAN_MODEL: ${FARSPAN_MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}
  FARSPAN_REVISION:
  FARSPAN_TOKENIZER:
  FARSPAN_TOKENIZER_REVISION:
  FARSPAN_SERVICE_SECRET_FILE: /run/farspan/service-secret
  FARSPAN_OTLP_TRACES_ENDPOINT: http://jaeger:4317
  FARSPAN_LOG_LEVEL:
  FARSPAN_LOG_FORMAT:
  HF_TOKEN:

x-healthcheck: &healthcheck
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 60m  # the first start downloads the model

services:
  gateway:
    <<: *farspan
    command: [gateway, --host=0.0.0.0, --port=8000, --grpc-port=50051, --metrics-port=9400]
    environment:
      <<: *environment
      FARSPAN_PREPROCESSOR_ADDRESS: preprocessor:50053
      FARSPAN_PARSER_ADDRESS: parser:50054
      FARSPAN_REDIS_URL_FILE: /run/farspan/redis-url
      FARSPAN_API_KEY:
      FARSPAN_METRICS_PREFIX:
      FARSPAN_SERVED_MODEL_NAME:
      FARSPAN_DISAGGREGATION_MIN_TOKENS:
    ports:
      - 127.0.0.1:${FARSPAN_PORT:-8000}:8000
      - 127.0.0.1:${FARSPAN_GRPC_PORT:-50051}:50051
    healthcheck:
      <<: *healthcheck
      test: [CMD, farspan, health, "127.0.0.1:50051"]
    stop_grace_period: 40s
    # The gateway can start in any order. This makes it stop first, so that open requests can finish.
    depends_on:
      preprocessor: {condition: service_started}
      parser: {condition: service_started}
      worker: {condition: service_started}
      jaeger: {condition: service_started}

  preprocessor:
    <<: *farspan
    command: [preprocessor, "--listen=0.0.0.0:50053"]
    environment:
      <<: *environment
      FARSPAN_TOOL_CALL_PARSER:
      FARSPAN_ALLOWED_MEDIA_DOMAINS:
    healthcheck:
      <<: *healthcheck
      test: [CMD, farspan, health, "127.0.0.1:50053"]

  parser:
    <<: *farspan
    command: [parser, "--listen=0.0.0.0:50054"]
    environment: *environment
    healthcheck:
      <<: *healthcheck
      test: [CMD, farspan, health, "127.0.0.1:50054"]

  # `docker compose up --scale worker=3`. Each registers in Redis, where the gateway finds it.
  worker: &worker
    <<: *farspan
    command: [worker, "--listen=0.0.0.0:50052"]
    environment:
      <<: *environment
      FARSPAN_REDIS_URL_FILE: /run/farspan/redis-url
      FARSPAN_DTYPE:
      FARSPAN_QUANTIZATION:
      FARSPAN_KV_CACHE_DTYPE:
      FARSPAN_SPECULATIVE_CONFIG:
      FARSPAN_LOAD_FORMAT:
      FARSPAN_MAX_MODEL_LEN:
      FARSPAN_MAX_NUM_SEQS:
      FARSPAN_MAX_NUM_BATCHED_TOKENS:
      FARSPAN_KV_CACHE_MEMORY_BYTES:
      FARSPAN_MEMORY_SHARE:
      FARSPAN_KV_TRANSPORT:
      FARSPAN_KV_OFFLOAD_DIR:
    healthcheck:
      <<: *healthcheck
      test: [CMD, farspan, health, "127.0.0.1:50052"]
    stop_grace_period: 40s
    depends_on:
      redis: {condition: service_healthy}

  # `docker compose --profile disaggregated up`. It computes long prompts, and the workers above decode them.
  prefill-worker:
    <<: *worker
    profiles: [disaggregated]
    command: [worker, --role=prefill, "--listen=0.0.0.0:50052"]

  # It holds only hints, so nothing is saved.
  redis:
    image: redis:7.4-alpine
    user: "10001:10001"  # the owner of the secrets
    command: [redis-server, /run/farspan/redis.conf, --bind, 0.0.0.0, --port, "6379", --save, ""]
    restart: unless-stopped
    cap_drop: [ALL]
    volumes:
      - secrets:/run/farspan:ro
    healthcheck:
      test:
        - CMD-SHELL
        - REDISCLI_AUTH=$$(cat /run/farspan/redis-password) redis-cli -h 127.0.0.1 -p 6379 ping | grep -q PONG
      interval: 2s
      timeout: 5s
      retries: 15
    depends_on:
      secrets: {condition: service_completed_successfully}

  jaeger:
    image: jaegertracing/jaeger:2.14.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:${JAEGER_PORT:-16686}:16686
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:16686/"]
      interval: 10s
      timeout: 5s
      retries: 3

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    cap_drop: [ALL]
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 10s
      timeout: 5s
      retries: 3

  # It opens on the dashboard. Anyone who reaches it may look, and nobody can log in.
  grafana:
    image: grafana/grafana:12.3.1
    restart: unless-stopped
    cap_drop: [ALL]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/farspan.json
    volumes:
      - ./deploy/monitoring/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/monitoring/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      timeout: 5s
      retries: 3
      start_period: 1m

  # Makes this deployment's secrets on its first start, and exits.
  secrets:
    build: .
    entrypoint: [write-secrets]
    command: [/run/farspan, "redis:6379"]
    network_mode: none
    volumes:
      - secrets:/run/farspan

volumes:
  cache:  # models and compiled kernels
  metrics:
  secrets:
