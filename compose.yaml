# A learner, its actors and TensorBoard: `docker compose up`. The variables are listed in docs/docker.md.
x-common: &common
  image: ${IMPALA_IMAGE:-impala-rl}
  pull_policy: never  # The image is built here. One of that name in a registry would be someone else's.
  init: true

services:
  learner:
    <<: *common
    build:
      context: .
      dockerfile: docker/Dockerfile
      args:
        BASE_IMAGE: ${IMPALA_BASE_IMAGE:-python:3.11-slim}
    user: root  # Only until the entrypoint has become the owner of runs/.
    environment:
      RUN_FOLDER: /runs/${IMPALA_RUN:-compose}
    command: >-
      impala learner --listen 0.0.0.0:47000 --token-file /token/token --run "/runs/${IMPALA_RUN:-compose}"
      --prometheus 0.0.0.0:9464
      ${IMPALA_ENV:+--env} ${IMPALA_ENV:-} ${IMPALA_PRESET:+--preset} ${IMPALA_PRESET:-} ${IMPALA_FLAGS:-}
    volumes:
      - ./runs:/runs
      - token:/token
    restart: on-failure:5  # With no limit, a mistake in the flags would restart it for ever.
    stop_grace_period: 30s

  actor:
    <<: *common
    command: impala actor --connect learner:47000 --token-file /token/token --name actor
    volumes:
      - token:/token:ro
    depends_on: [learner]
    deploy:
      replicas: ${IMPALA_ACTORS:-2}
    restart: on-failure:5

  tensorboard:
    <<: *common
    user: root
    command: tensorboard --logdir /runs --host 0.0.0.0 --port 6006
    volumes:
      - ./runs:/runs:ro
    ports:
      - 127.0.0.1:${IMPALA_TENSORBOARD_PORT:-6006}:6006
    depends_on: [learner]

  prometheus:
    profiles: [prometheus]  # It starts only with `docker compose --profile prometheus up`.
    image: ${IMPALA_PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    volumes:
      - ./docker/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:${IMPALA_PROMETHEUS_PORT:-9090}:9090

volumes:
  token:
  prometheus:
