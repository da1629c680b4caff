# A server, CPU workers and Postgres. `--profile gpu` adds a worker for each NVIDIA GPU.
# docs/deployment.md has the variables, which go in a file named .env beside this one.
name: haltode

x-database: &database
  HALTODE_DATABASE_URL: postgresql://haltode@postgres:5432/haltode
  PGPASSWORD: &password ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD to a secret in .env}

x-haltode: &haltode
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 30s  # Jobs save a checkpoint first.
  environment: *database
  volumes:
    - data:/data
  depends_on:
    postgres:
      condition: service_healthy
  logging: &logging
    driver: json-file
    options: {max-size: 20m, max-file: "5"}

services:
  server:
    <<: *haltode
    command: [serve, --host, 0.0.0.0, --data-dir, /data, --workers, "0"]
    environment:
      <<: *database
      HALTODE_TOKEN: ${HALTODE_TOKEN:?Set HALTODE_TOKEN to a secret in .env}
    ports:
      - ${HALTODE_BIND:-127.0.0.1}:${HALTODE_PORT:-8000}:8000

  worker:
    <<: *haltode
    command: [worker, --data-dir, /data, --device, cpu, --workers, "${HALTODE_WORKERS:-2}"]
    healthcheck:
      disable: true  # It has no port. The server lists those that are alive at /v1/workers.

  gpu-worker:
    <<: *haltode
    profiles: [gpu]
    build:
      context: .
      args:
        VARIANT: cuda
    command: [worker, --data-dir, /data, --device, cuda, --gpus-per-job, "${HALTODE_GPUS_PER_JOB:-1}"]
    shm_size: 1gb  # For NCCL, in a job with several GPUs.
    healthcheck:
      disable: true
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  postgres:
    image: postgres:15
    restart: unless-stopped
    command: [postgres, -c, max_connections=500]
    environment:
      POSTGRES_USER: haltode
      POSTGRES_DB: haltode
      POSTGRES_PASSWORD: *password
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since while it sets itself up it already answers on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, haltode]
      interval: 5s
      retries: 24
    logging: *logging

volumes:
  data:
  postgres:
