# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
# It needs the NVIDIA Container Toolkit.

services:
  worker: &worker
    environment: &environment
      FARSPAN_DEVICE: cuda
      FARSPAN_TENSOR_PARALLEL_SIZE:
      FARSPAN_ENABLE_EXPERT_PARALLEL:
      FARSPAN_GPU_MEMORY_UTILIZATION:
    shm_size: 8gb  # ranks talk through shared memory
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  # The worker takes GPUs from the first, so name later ones here.
  prefill-worker:
    <<: *worker
    environment:
      <<: *environment
      CUDA_VISIBLE_DEVICES: ${PREFILL_GPUS:-1}
