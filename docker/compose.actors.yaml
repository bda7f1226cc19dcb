# Actors alone, for a learner on another machine. With its token in impala.token at the repository's root:
#   IMPALA_CONNECT=HOST:47000 IMPALA_TOKEN=$(cat impala.token) docker compose -f docker/compose.actors.yaml up
name: impala-actors

services:
  actors:
    image: ${IMPALA_IMAGE:-impala-rl}
    pull_policy: never
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE_IMAGE: ${IMPALA_BASE_IMAGE:-python:3.11-slim}
    init: true
    # One container with several processes, so that the machine downloads each version of the weights once.
    command: impala actor --procs ${IMPALA_PROCS:-auto} --name "${IMPALA_NAME:-remote}"
    environment:
      IMPALA_CONNECT: ${IMPALA_CONNECT:?set it to the learner's HOST:PORT}
      IMPALA_TOKEN: ${IMPALA_TOKEN:?set it to the learner's token}
    restart: on-failure:5
