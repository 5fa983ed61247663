# docker compose -f docker-compose.yml -f docker-compose.gpu.yml run --build --rm demo
# Needs the NVIDIA Container Toolkit. Each TaskManager claims GPUS_PER_TASK_MANAGER GPUs of its own.

x-cuda: &cuda
  build:
    args:
      EXTRAS: "[cuda12]"
      TORCH_INDEX: https://download.pytorch.org/whl/cu126

services:
  jobmanager: *cuda
  demo: *cuda
  taskmanager:
    <<: *cuda
    environment:
      FLINK_PROPERTIES_EXTRA: |
        external-resources: gpu
        external-resource.gpu.amount: ${GPUS_PER_TASK_MANAGER:-1}
        external-resource.gpu.driver-factory.class: org.apache.flink.externalresource.gpu.GPUDriverFactory
        external-resource.gpu.param.discovery-script.args: --enable-coordination-mode --coordination-file /var/lib/flink-gpu/devices/claims
    # The discovery script frees a claim whose pid is gone, so the TaskManagers have to see one another's.
    pid: service:jobmanager
    volumes:
      - devices:/var/lib/flink-gpu/devices
    ulimits:
      memlock: -1 # the ring is page-locked
    deploy:
      replicas: ${TASK_MANAGERS:-1}
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  devices:
    driver_opts: { type: tmpfs, device: tmpfs, o: "uid=9999,gid=9999,size=1m" } # no claim outlives the cluster
