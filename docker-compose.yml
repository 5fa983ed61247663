# docker compose run --build --rm demo      starts the cluster and submits the demo
# docs/docker.md has the rest, and docker-compose.gpu.yml gives the TaskManagers GPUs.
name: flink-gpu

x-flink: &flink
  build:
    context: .
    dockerfile: docker/Dockerfile
  init: true # reaps the device workers
  user: "9999:9999"
  environment:
    JOB_MANAGER_RPC_ADDRESS: jobmanager
    FLINK_PROPERTIES: |
      gpu.persist.dir: /var/lib/flink-gpu/tables
      taskmanager.numberOfTaskSlots: ${SLOTS:-2}
  volumes:
    - tables:/var/lib/flink-gpu/tables

services:
  jobmanager:
    <<: *flink
    command: jobmanager
    ports:
      - "127.0.0.1:${FLINK_PORT:-8081}:8081"
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8081/overview')"]
      interval: 5s
      timeout: 5s
      retries: 12
      start_period: 60s

  taskmanager:
    <<: *flink
    command: taskmanager
    shm_size: ${SHM_SIZE:-1gb}
    deploy:
      replicas: ${TASK_MANAGERS:-2}
    depends_on:
      jobmanager:
        condition: service_healthy
    healthcheck:
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/6122"]
      interval: 5s
      timeout: 5s
      retries: 12
      start_period: 60s

  # Also the client for your own programs: docker compose run --rm demo python job.py
  demo:
    <<: *flink
    profiles: [demo]
    command: flink-gpu demo --cluster jobmanager:8081
    depends_on:
      taskmanager:
        condition: service_healthy

volumes:
  tables:
