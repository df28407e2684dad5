# docker compose -f deploy/compose.yaml up --build
# The secrets here are for a trial on your own machine, and no port is open to any other.
name: modelshelf

x-s3: &s3
  AWS_ENDPOINT_URL: http://minio:9000
  AWS_ACCESS_KEY_ID: demo
  AWS_SECRET_ACCESS_KEY: demo-secret

x-example: &example
  build:
    context: ..
    dockerfile: deploy/gateway.Dockerfile
    target: example
    args: {EXTRAS: sklearn}
  read_only: true
  tmpfs: [/tmp]

services:
  minio:
    # MinIO's makers no longer publish images, so this takes conda-forge's build.
    build:
      dockerfile_inline: |
        FROM mambaorg/micromamba:2
        RUN micromamba install --yes --name base --channel conda-forge minio-server
    command: [minio, server, /tmp/data, --address, ":9000", --certs-dir, /tmp/certs]
    environment:
      MINIO_ROOT_USER: demo
      MINIO_ROOT_PASSWORD: demo-secret
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"

  upload:
    <<: *example
    command: [python, fill_bucket.py]
    environment:
      <<: *s3
      AWS_MAX_ATTEMPTS: "10" # MinIO may still be starting.
    depends_on: [minio]

  sidecar:
    build: {context: .., dockerfile: deploy/sidecar.Dockerfile}
    environment:
      <<: *s3
      MODELSHELF_MODELS: s3://demo/models
      MODELSHELF_DISK_BUDGET: 1GiB
      MODELSHELF_LISTEN: 0.0.0.0:8077
      MODELSHELF_TOKEN_FILE: /run/secrets/token
    secrets: [token]
    volumes: [cache:/var/cache/modelshelf]
    ports: [127.0.0.1:8077:8077]
    read_only: true
    healthcheck:
      test: [CMD, modelshelf, stats, --sidecar, 127.0.0.1:8077]
      interval: 10s
    depends_on:
      upload: {condition: service_completed_successfully}

  service:
    <<: *example
    command: [uvicorn, service:app, --host, 0.0.0.0]
    environment:
      MODELSHELF_SIDECAR: http://sidecar:8077
      MODELSHELF_TOKEN_FILE: /run/secrets/token
    secrets: [token]
    volumes: [cache:/var/cache/modelshelf:ro]
    ports: [127.0.0.1:8000:8000]
    depends_on:
      sidecar: {condition: service_healthy}

secrets:
  token: {file: compose.token}

volumes:
  cache:
