# One image serves as JobManager, TaskManager and client. CUDA's libraries come in torch's wheels and the
# driver from the NVIDIA Container Toolkit, so the GPU image needs no CUDA base. docs/docker.md has the rest.
#
#   docker build -f docker/Dockerfile -t flink-gpu:cpu .
#   docker build -f docker/Dockerfile -t flink-gpu:cuda12 --build-arg EXTRAS=[cuda12] \
#       --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cu126 .

ARG BASE=python:3.11-slim-bookworm

# The large layers come first, so that a change to the source neither repeats nor pushes them.
FROM ${BASE} AS flink
# Triton's launchers and the CPU kernels are compiled with gcc at run time, and Flink's GPU discovery script calls ps.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openjdk-17-jre-headless gcc libc6-dev procps \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 9999 --user-group flink \
    && python -m venv /opt/venv
ENV PATH=/opt/venv/bin:/opt/flink/bin:$PATH PIP_NO_CACHE_DIR=1

ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --index-url "$TORCH_INDEX" "torch>=2.11,<2.17"
# Where PyFlink has no wheels, it is compiled, with tools that leave again.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openjdk-17-jdk-headless g++ \
    && JAVA_HOME="$(dirname "$(dirname "$(realpath /usr/bin/javac)")")" pip install apache-flink==2.3.0 \
    && apt-get purge -y --auto-remove openjdk-17-jdk-headless g++ \
    && rm -rf /var/lib/apt/lists/* \
    # Flink's scripts follow no links, so its folders move to where the official image has them.
    && pyflink="$(echo /opt/venv/lib/python3*/site-packages/pyflink)" \
    && mkdir -p /opt/flink/conf /opt/flink/log \
    && for folder in bin lib opt plugins; do \
        mv "$pyflink/$folder" /opt/flink && ln -s "/opt/flink/$folder" "$pyflink/$folder" || exit; \
    done \
    && chown -R flink:flink /opt/flink

# What Flink's distribution has in opt/, and its pip package lacks.
COPY docker/jars.sha256 /opt/
RUN cd /opt/flink/opt \
    && while read -r _ jar; do \
        python -c "import sys, urllib.request; urllib.request.urlretrieve(*sys.argv[1:])" \
            "https://repo.maven.apache.org/maven2/org/apache/flink/${jar%-2.3.0.jar}/2.3.0/$jar" "$jar" || exit; \
    done < /opt/jars.sha256 \
    && sha256sum --check --strict /opt/jars.sha256

FROM flink AS wheel
RUN apt-get update \
    && apt-get install -y --no-install-recommends openjdk-17-jdk-headless \
    && pip install "setuptools>=77"
WORKDIR /src
COPY pyproject.toml setup.py README.md LICENSE ./
COPY java-bridge java-bridge
COPY native native
COPY flink_gpu flink_gpu
RUN pip wheel --no-deps --no-build-isolation --wheel-dir /wheel .

FROM flink
COPY --from=wheel /wheel /opt/wheel
ARG EXTRAS=""
RUN pip install "$(echo /opt/wheel/*.whl)${EXTRAS}"

COPY docker/entrypoint.py /opt/
COPY docker/docker-entrypoint.sh /
RUN chmod 755 /docker-entrypoint.sh && chmod 644 /opt/entrypoint.py && chmod 1777 /opt/flink/log \
    && install -d -o flink -g flink /var/lib/flink-gpu/tables /var/lib/flink-gpu/devices /work
USER 9999:9999
ENV LANG=C.UTF-8 FLINK_HOME=/opt/flink FLINK_CONF_DIR=/tmp/flink-conf
RUN cd /opt && python -B -c "import entrypoint; entrypoint.write_defaults()" \
    # These links serve a container that skips the entry point.
    && mkdir -m 777 "$FLINK_CONF_DIR" && ln -s /opt/flink/conf/* "$FLINK_CONF_DIR" \
    && ln -s "$(flink-gpu jar)" /opt/flink/opt/flink-gpu.jar
WORKDIR /work
EXPOSE 6122 6123 6124 8081
ENTRYPOINT ["/docker-entrypoint.sh"]
CMD ["flink-gpu", "--help"]
