# The example packs, with NATS and Redis:
#   docker compose up --build --wait
#   docker compose exec aw-serve aw-serve call calculator "What is 2 + 2?"
name: aw-serve

services:
  aw-serve:
    build: .
    environment:
      GREENTIC_EVENTS_NATS_URL: nats://nats:4222
      GREENTIC_AW_REDIS_URL: redis://redis:6379/0
      AW_SERVE_PACKS: /packs
      # Not clock: it needs mcp-server-time, which the image lacks.
      GREENTIC_AW_WARM_PACKS: calculator,support
      AW_SERVE_REQUIRE_WARM: "on"
    volumes:
      - ./examples/packs:/packs:ro
    ports:
      - 127.0.0.1:9464:9464
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # The drain (25 s), the longest write tool (30 s), and handing back and closing.
    stop_grace_period: 75s
    depends_on:
      nats: {condition: service_healthy}
      redis: {condition: service_healthy}

  nats:
    image: nats:2-alpine
    command: [--jetstream, --store_dir, /data, --http_port, "8222"]
    volumes:
      - nats:/data
    ports:
      - 127.0.0.1:4222:4222
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 2s
      retries: 30

  redis:
    image: redis:7-alpine
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    volumes:
      - redis:/data
    ports:
      - 127.0.0.1:6379:6379
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      retries: 30

volumes:
  nats:
  redis:
