# Puts the learner on an NVIDIA GPU: docker compose -f compose.yaml -f docker/compose.gpu.yaml up
# It is a file of its own because a GPU reservation is fatal on a host without one.
services:
  learner:
    image: &image ${IMPALA_IMAGE:-impala-rl}-cuda
    build:
      args:
        TORCH_INDEX: ""  # The default index, whose torch has CUDA.
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
  actor:
    image: *image
  tensorboard:
    image: *image
