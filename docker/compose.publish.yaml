# Lets in actors from other machines: docker compose -f compose.yaml -f docker/compose.publish.yaml up
# Docker opens a published port past the host's firewall rules. Only holders of the token get through it.
services:
  learner:
    ports:
      - ${IMPALA_PUBLISH:-47000}:47000
