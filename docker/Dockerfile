# One image serves as JobManager, TaskManager and client. CUDA's libraries come in torch's wheels and the
# driver from the NVIDIA Container Toolkit, so the GPU image needs no CUDA base.
#
#   docker build -f docker/Dockerfile -t flink-gpu:cpu .
#   docker build -f docker/Dockerfile -t flink-gpu:cuda12 --build-arg EXTRAS=[cuda12] \
#       --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cu126 .

FROM python:3.11-slim-bookworm AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends openjdk-17-jdk-headless build-essential \
    && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1

# The large downloads come first, so that a change to the source does not repeat them.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --index-url "$TORCH_INDEX" "torch>=2.11"
RUN pip install apache-flink==2.3.0

WORKDIR /src
COPY pyproject.toml setup.py README.md LICENSE ./
COPY java-bridge java-bridge
COPY native native
COPY flink_gpu flink_gpu
ARG EXTRAS=""
RUN pip install ".${EXTRAS}"

FROM python:3.11-slim-bookworm
# Triton's launchers and the CPU kernels are compiled with gcc at run time, and Flink's GPU discovery script calls ps.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openjdk-17-jre-headless gcc libc6-dev procps \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 9999 --user-group flink \
    && install -d -o flink -g flink /var/lib/flink-gpu/tables /var/lib/flink-gpu/devices /var/log/flink /work
COPY --from=build /opt/venv /opt/venv
COPY docker/entrypoint.py /opt/entrypoint.py

ENV PATH=/opt/venv/bin:$PATH \
    LANG=C.UTF-8 \
    FLINK_CONF_DIR=/tmp/flink-conf \
    FLINK_LOG_DIR=/var/log/flink
USER 9999:9999
WORKDIR /work
EXPOSE 6122 6123 6124 8081
ENTRYPOINT ["python", "/opt/entrypoint.py"]
CMD ["flink-gpu", "--help"]
