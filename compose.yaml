# The example packs, with NATS, Redis and PostgreSQL:
#   docker compose up --build --wait
#   docker compose exec aw-serve aw-serve call calculator "What is 2 + 2?"
# And the console, at http://127.0.0.1:8080. The first command prints the token to sign in with:
#   docker compose run --rm console console add-user me --role operator
#   docker compose up --wait console
name: aw-serve

services:
  aw-serve:
    build: .
    environment:
      GREENTIC_EVENTS_NATS_URL: nats://nats:4222
      GREENTIC_AW_REDIS_URL: redis://redis:6379/0
      AW_SERVE_DATABASE_URL: postgresql://aw:aw@postgres/aw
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
      postgres: {condition: service_healthy}

  console:
    build: .
    # Started only by name, since it needs a user first.
    profiles: [console]
    command: [console]
    environment:
      GREENTIC_EVENTS_NATS_URL: nats://nats:4222
      GREENTIC_AW_REDIS_URL: redis://redis:6379/0
      AW_SERVE_DATABASE_URL: postgresql://aw:aw@postgres/aw
      AW_SERVE_PACKS: /packs
      AW_SERVE_CONSOLE: 0.0.0.0:8080
      AW_SERVE_CONSOLE_USERS: /var/lib/aw-serve/users.yaml
    volumes:
      - ./examples/packs:/packs:ro
      - users:/var/lib/aw-serve
    ports:
      - 127.0.0.1:8080:8080
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # The drain (25 s), and answering what is left and closing.
    stop_grace_period: 35s
    # The image's own is for a replica.
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/healthz')"]
      interval: 5s
      start_period: 30s
    depends_on: [aw-serve]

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

  postgres:
    image: postgres:17-alpine
    environment: {POSTGRES_USER: aw, POSTGRES_PASSWORD: aw}
    volumes:
      - postgres:/var/lib/postgresql/data
    ports:
      - 127.0.0.1:5432:5432
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, aw]
      interval: 2s
      retries: 30

volumes:
  nats:
  postgres:
  redis:
  users:
