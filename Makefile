# Every target installs what it needs into .venv. The machine needs Python 3.11 or 3.12, a JDK 17 and make.

PYTHON ?= $(shell for name in python3 python3.12 python3.11; do \
	$$name -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null \
	&& echo $$name && break; done)
# The builds of CuPy and torch that this machine's driver and cards can run. Without a driver there are none.
BUILD := $(if $(PYTHON),$(shell $(PYTHON) -I flink_gpu/runtime/builds.py))
CUDA ?= $(word 1,$(BUILD))
TORCH_INDEX ?= $(word 2,$(BUILD))
PIP_TORCH = $(BIN)/pip install --quiet $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX))
JAVAC := $(if $(JAVA_HOME),$(JAVA_HOME)/bin/javac,javac)
TORCH := $(shell sed -n 's/.*"\(torch>=[^"]*\)".*/\1/p' pyproject.toml)
OLDEST_TORCH := $(shell sed -n 's/.*"torch>=\([0-9.]*\).*/\1/p' pyproject.toml)
OLDEST_FLINK := $(shell sed -n 's/.*"apache-flink>=\([0-9.]*\).*/\1/p' pyproject.toml)
BIN := .venv/bin
JAR := flink_gpu/jars/flink-gpu.jar
# Idle OpenMP and OpenBLAS threads would spin on the cores that the other test process needs.
PYTEST := OMP_WAIT_POLICY=PASSIVE OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/pytest -q --numprocesses 2 --dist loadgroup
PRETEND := $(CURDIR)/tests/pretend_gpu/path:$(CURDIR)

.PHONY: demo test test-recovery test-deployments test-manual test-kafka test-pretend-gpu test-card test-oldest-torch test-install chaos bench
.PHONY: test-image test-flink-2.2 lint java-test format docs declarations jar check-tools clean

demo: .venv/installed $(JAR)
	$(BIN)/flink-gpu demo

# Two processes, since a Flink test mostly waits. Tests on the shared cluster stay in one of them.
test: .venv/installed-dev $(JAR)
	$(PYTEST) -m "not recovery and not deployment and not manual and not kafka and not image"

# The chaos suite's short form, and jobs on persisted tables that are stopped, failed and restored.
test-recovery: .venv/installed-dev $(JAR)
	$(PYTEST) -m recovery

# Application clusters with high availability, the other schedulers, TLS, and `flink-gpu sql`.
test-deployments: .venv/installed-dev $(JAR)
	$(PYTEST) --dist loadfile -m deployment

# The manual's code blocks and the examples.
test-manual: .venv/installed-dev $(JAR)
	$(PYTEST) --dist worksteal -m manual

# A job from Kafka into Kafka, on a broker from Maven Central.
test-kafka: .venv/installed-dev $(JAR)
	mvn --batch-mode --quiet --file tests/kafka/pom.xml org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies
	$(BIN)/pytest -q -m kafka

# Builds docker/Dockerfile and runs its containers in network namespaces, with no engine and no registry.
test-image: .venv/installed-dev
	@test "$$(id -u)" = 0 && command -v buildah >/dev/null && command -v mmdebstrap >/dev/null && command -v ip >/dev/null \
		&& { docker compose version || docker-compose version; } >/dev/null 2>&1 \
		|| { echo "make test-image needs root on Linux, 15 GB of disk, Debian's buildah, mmdebstrap and iproute2,"; \
		echo "and Docker Compose 2 or later (conda-forge has it as docker-compose). It needs no Docker engine."; exit 1; }
	$(BIN)/pytest -q -m image tests/image

# The GPU tests, and those that leave the device to `auto`, where there is no card.
test-pretend-gpu: .venv/installed-dev $(JAR)
	PYTHONPATH=$(PRETEND) $(PYTEST) --timeout 600 -m "(gpu or auto) and not real_card"

# It needs no network, so it installs nothing: without .venv, it takes the Python that has torch.
CARD_PYTHON ?= $(firstword $(wildcard $(BIN)/python) python3)
test-card:
	$(CARD_PYTHON) -m benchmarks.card $(if $(COMMIT),--commit $(COMMIT)) $(if $(REPORT),--report $(REPORT))

test-oldest-torch: .venv/oldest/site-packages $(JAR)
	PYTHONPATH=$(CURDIR)/$< $(PYTEST) -m torch_internals
	PYTHONPATH=$(CURDIR)/$<:$(PRETEND) $(PYTEST) -m "torch_internals and gpu and not real_card"

# The jar that was built against 2.3, on the oldest supported Flink. The SQL client needs that Flink's gateway.
# Without FLINK_HOME, PyFlink starts the JVM of the last Flink on the import path, which is 2.3.
test-flink-2.2: .venv/flink-2.2/site-packages $(JAR)
	mvn --batch-mode --quiet --non-recursive org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy \
		-Dartifact=org.apache.flink:flink-sql-gateway:$(OLDEST_FLINK) -DoutputDirectory=examples/java/target
	PYTHONPATH=$(CURDIR)/$< FLINK_HOME=$(CURDIR)/$</pyflink \
		$(PYTEST) -m "(flink or cluster or recovery or deployment) and not manual and not kafka"

test-install: check-tools
	.ci/check-install $(PYTHON)

SEED ?= 1
chaos: .venv/installed-dev $(JAR)
	FLINK_GPU_CHAOS=$(SEED) $(BIN)/pytest -v tests/chaos

DEVICE ?= $(if $(CUDA),cuda,cpu)
bench: .venv/baselines $(JAR)
	PYTHONPATH=$(CURDIR)/.venv/baselines $(BIN)/python -m benchmarks --device $(DEVICE) $(ONLY)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

java-test:
	mvn --batch-mode --no-transfer-progress verify

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	mvn --batch-mode --quiet spotless:apply

docs: .venv/installed
	$(BIN)/python docs/generate.py
	$(BIN)/python -m benchmarks.card.page

# Tells the jar of the algorithms and their settings, as Python declares them.
declarations: .venv/installed
	$(BIN)/python java-bridge/declare.py

jar: $(JAR)

$(JAR): $(shell find java-bridge/src/main -type f) flink_gpu/runtime/options.json | .venv/installed
	$(BIN)/python setup.py --quiet build_jar

.venv/installed: pyproject.toml | check-tools
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(if $(TORCH_INDEX),$(PIP_TORCH) "$(TORCH)")
	$(BIN)/pip install --quiet "setuptools>=77" --editable ".$(if $(CUDA),[$(CUDA)])"
	touch $@

# The tests import CuPy even where there is no GPU.
.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev,huggingface,onnx,$(or $(CUDA),cuda13)]"
	touch $@

.venv/oldest/site-packages: .venv/installed-dev
	rm -rf $@
	$(PIP_TORCH) --target $@ "torch==$(OLDEST_TORCH).*"

# Its other dependencies are those of 2.3.
.venv/flink-2.2/site-packages: .venv/installed-dev
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ apache-flink==$(OLDEST_FLINK) apache-flink-libraries==$(OLDEST_FLINK)

.venv/baselines: benchmarks/requirements.txt .venv/installed-dev
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ --requirement $<
	$(BIN)/pip install --quiet --no-deps --target $@/newer-arrow "pyarrow>=18"
	$(BIN)/pip install --quiet --no-deps --target $@/older-torch "torch==2.14.*"

check-tools:
	@test -n "$(PYTHON)" || { echo "flink-gpu needs Python 3.11 or 3.12. Install one, or pass PYTHON=path."; exit 1; }
	@$(JAVAC) -version 2>&1 | grep -Eq '^javac (1[7-9]|[2-9][0-9])' \
		|| { echo "flink-gpu needs a JDK 17. Install one (such as openjdk-17-jdk-headless), or set JAVA_HOME."; exit 1; }

clean:
	rm -rf build dist flink_gpu/jars target java-bridge/target examples/java/target
