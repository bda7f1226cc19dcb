# Puts the learner on NVIDIA GPUs: docker compose -f compose.yaml -f docker/compose.gpu.yaml up
# It is a file of its own because a GPU reservation is fatal on a host without one.
services:
  learner:
    image: &image ${IMPALA_IMAGE:-impala-rl}-cuda
    build:
      args:
        TORCH_INDEX: ""  # The default index, whose torch has CUDA.
    # With --device cuda, a GPU that cannot be used is an error rather than a slow run.
    command: >-
      impala learner --listen 0.0.0.0:47000 --token-file /token/token --run "/runs/${IMPALA_RUN:-compose}"
      --prometheus 0.0.0.0:9464
      --device cuda ${IMPALA_ENV:+--env} ${IMPALA_ENV:-} ${IMPALA_PRESET:+--preset} ${IMPALA_PRESET:-} ${IMPALA_FLAGS:-}
    shm_size: 1gb  # NCCL joins several learners through /dev/shm, of which a container gets only 64 MB by default.
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all  # One learner uses the first, and --learners N uses the first N.
              capabilities: [gpu]
  actor:
    image: *image
  tensorboard:
    image: *image
