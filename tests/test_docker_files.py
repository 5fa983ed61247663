"""What can be checked without the image: the compose files, the entry point and the Kubernetes manifests.

tests/image builds the image and runs it.
"""

import os
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from flink_gpu.cluster.configuration import SHARED_OPTIONS
from flink_gpu.operators.flink_config import parse_options, read_options, write_options
from flink_gpu.runtime.options import Options
from tests.image.compose import MISSING, compose_command, services
from tests.image.manifests import kubernetes_objects, operator_pod

ROOT = Path(__file__).parent.parent
DOCKERFILE = (ROOT / "docker" / "Dockerfile").read_text()


@pytest.fixture
def compose():
    """Returns the services as Compose resolves them from the given files."""
    if not compose_command():
        pytest.skip(MISSING)
    return services


class EntryPoint:
    """The entry point, with folders in the place of the image's /opt/flink and /tmp."""

    def __init__(self, folder):
        self.home, self.copy = folder / "flink", folder / "flink-conf"
        for part in ("bin", "opt", "plugins"):
            (self.home / part).mkdir(parents=True)
        self.variables = {"PATH": os.defpath, "PYTHONPATH": ROOT, "FLINK_HOME": self.home, "TMPDIR": folder}
        self.variables["FLINK_CONF_DIR"] = self.copy
        command = [sys.executable, "-B", "-c", "import entrypoint; entrypoint.write_defaults()"]
        subprocess.run(command, cwd=ROOT / "docker", env=self.variables, check=True)

    def run(self, *command, **variables):
        command = [sys.executable, ROOT / "docker" / "entrypoint.py", *command]
        return subprocess.run(command, env=self.variables | variables, capture_output=True, text=True)

    def options(self, **variables):
        """The configuration that a command gets in a container with these variables."""
        done = self.run("sh", "-c", 'cat "$FLINK_CONF_DIR/config.yaml"', **variables)
        assert done.returncode == 0, done.stderr
        return parse_options(done.stdout)

    def mount(self, files):
        for file in (self.home / "conf").iterdir():
            file.unlink()
        for name, text in files.items():
            (self.home / "conf" / name).write_text(text)


@pytest.fixture
def entry(tmp_path):
    return EntryPoint(tmp_path)


def test_the_cluster_shares_its_tables_and_publishes_only_on_loopback(compose, entry):
    services = compose("docker-compose.yml", TASK_MANAGERS="3")
    folder = entry.options(**services["demo"]["environment"])["gpu.persist.dir"]
    for service in services.values():
        assert [(v["source"], v["target"]) for v in service["volumes"]] == [("tables", folder)]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert service["user"] == re.search(r"^USER (.+)", DOCKERFILE, re.M)[1] != "0:0"
    task_manager = services["taskmanager"]
    assert (task_manager["deploy"]["replicas"], int(task_manager["shm_size"])) == (3, 1 << 30)
    assert task_manager["healthcheck"]["test"] and services["jobmanager"]["healthcheck"]["test"]
    assert services["demo"]["command"] == ["flink-gpu", "demo", "--cluster", "jobmanager:8081"]


def test_the_gpu_override_adds_to_the_configuration(compose, entry):
    services = compose("docker-compose.yml", "docker-compose.gpu.yml", GPUS_PER_TASK_MANAGER="2")
    task_manager = services["taskmanager"]
    options = entry.options(**task_manager["environment"])
    assert (options["external-resources"], options["external-resource.gpu.amount"]) == ("gpu", 2)
    claims = Path(options["external-resource.gpu.param.discovery-script.args"].split()[-1])
    assert {v["target"] for v in task_manager["volumes"]} == {options["gpu.persist.dir"], str(claims.parent)}
    assert task_manager["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert {service["build"]["args"]["EXTRAS"] for service in services.values()} == {"[cuda12]"}


def test_containers_get_the_local_clusters_options(entry):
    options = entry.options(JOB_MANAGER_RPC_ADDRESS="jm", FLINK_PROPERTIES="a: {b: 1}")
    assert parse_options(SHARED_OPTIONS.read_text()).items() <= options.items()
    assert (options["jobmanager.rpc.address"], options["rest.address"], options["a.b"]) == ("jm", "jm", 1)
    assert "localhost" not in options.values()


def test_later_variables_win_and_may_name_others(entry):
    options = entry.options(
        JOB_MANAGER_RPC_ADDRESS="first",
        FLINK_PROPERTIES="jobmanager.rpc.address: second\na: 1\nkey: ${SECRET}$UNSET",
        FLINK_PROPERTIES_EXTRA="a: 2",
        SECRET="x: #y",
    )
    assert (options["rest.address"], options["a"], options["key"]) == ("second", 2, "x: #y$UNSET")


def test_a_mounted_configuration_replaces_the_images_and_is_not_written(entry):
    text = "taskmanager: {memory.flink.size: 1g}\npython.executable: /mine\nrest.address: theirs\n"
    entry.mount({"config.yaml": text, "log4j-console.properties": "mine", "core-site.xml": "<a/>"})
    options = entry.options(FLINK_PROPERTIES="a: 1")
    assert "--add-opens" in options.pop("env.java.default-opts.all")
    pythons = dict.fromkeys(["gpu.python.executable", "python.client.executable"], sys.executable)
    assert options == parse_options(text) | pythons | {"a": 1}
    assert (entry.home / "conf" / "config.yaml").read_text() == text
    assert (entry.copy / "log4j-console.properties").read_text() == "mine"
    assert (entry.copy / "core-site.xml").exists() and (entry.copy / "log4j-cli.properties").exists()
    assert "a" not in entry.options(), "a restart begins with the mounted file again"


def test_a_configuration_folder_may_be_named(entry, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "config.yaml").write_text("a: 1")
    assert entry.options(FLINK_CONF_DIR=tmp_path / "own")["a"] == 1
    assert [file.read_text() for file in (tmp_path / "own").iterdir()] == ["a: 1"]


@pytest.mark.parametrize("value", ["off", "no", "0123", "089", "1e5", "12:30", "1_000", "2027-01-01", "="])
def test_a_value_reaches_flink_as_it_was_written(value, tmp_path):
    write_options(tmp_path, parse_options(f"a: {value}"))
    assert (tmp_path / "config.yaml").read_text() == f"a: '{value}'\n"
    assert read_options(tmp_path) == {"a": value}


def test_plugins_are_linked_also_after_a_restart(entry):
    for name in ("a-1.0.jar", "b.jar", "c.jar"):
        (entry.home / "opt" / name).write_text(name)
    for _ in range(2):
        assert entry.run("true", ENABLE_BUILT_IN_PLUGINS="a-1.0.jar; b.jar;").returncode == 0
    found = {jar.parent.name: jar.read_text() for jar in entry.home.glob("plugins/*/*")}
    assert found == {"a-1.0": "a-1.0.jar", "b": "b.jar"}


def test_mistakes_stop_the_container_with_their_cause(entry):
    def refusal(command="true", **variables):
        done = entry.run(command, **variables)
        assert done.returncode == 1 and "Traceback" not in done.stderr
        return done.stderr

    (entry.home / "opt" / "a.jar").touch()
    assert re.search("names b.jar, which is not in .*: a.jar", refusal(ENABLE_BUILT_IN_PLUGINS="b.jar"))
    (entry.home / "plugins").rmdir()
    assert "cannot write" in refusal(ENABLE_BUILT_IN_PLUGINS="a.jar")
    assert "FLINK_PROPERTIES is not YAML" in refusal(FLINK_PROPERTIES="parallelism.default=2")
    assert "FLINK_PROPERTIES_EXTRA is not YAML" in refusal(FLINK_PROPERTIES_EXTRA="a: [")
    assert "Usage: jobmanager" in refusal("job-manager")
    entry.mount({"flink-conf.yaml": "a: 1"})
    assert "has no config.yaml" in refusal()


def test_a_command_dies_of_a_closed_pipe_as_usual(entry):
    assert entry.run("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


def test_everything_that_the_image_copies_is_in_its_context():
    sources = [s for line in re.findall(r"^COPY (?!--from)(.+) \S+$", DOCKERFILE, re.M) for s in line.split()]
    assert set(sources) == set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / source).exists() for source in sources)


def test_the_image_names_one_version_of_flink():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (version,) = set(re.findall(r"\d+\.\d+\.\d+", DOCKERFILE))
    (flink,) = (Requirement(line) for line in requirements if line.startswith("apache-flink"))
    assert version in flink.specifier
    jars = (ROOT / "docker" / "jars.sha256").read_text()
    assert all(re.fullmatch(rf"[0-9a-f]{{64}}  \S+-{version}\.jar", line) for line in jars.splitlines())
    (deployment,) = kubernetes_objects("FlinkDeployment")
    assert deployment["spec"]["flinkVersion"] == "v{}_{}".format(*version.split("."))


def mounted(pod):
    """A pod's volumes, by the path at which its container has them."""
    volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", ())}
    (container,) = pod["spec"]["containers"]
    return {mount["mountPath"]: volumes[mount["name"]] for mount in container.get("volumeMounts", ())}


def session_pods():
    return [item["spec"]["template"] for item in kubernetes_objects("Deployment", "Job")]


def operator_pods():
    (deployment,) = kubernetes_objects("FlinkDeployment")
    return [operator_pod(deployment, role) for role in ("jobManager", "taskManager")]


def test_the_kubernetes_pods_share_the_tables_folder(entry):
    config_map, deployment = kubernetes_objects("ConfigMap", "FlinkDeployment")
    (claim,) = kubernetes_objects("PersistentVolumeClaim")
    for options, pods in [
        (entry.options(**config_map["data"]), session_pods()[1:]),  # that JobManager is no client
        (deployment["spec"]["flinkConfiguration"], operator_pods()),
    ]:
        volumes = [mounted(pod)[options["gpu.persist.dir"]]["persistentVolumeClaim"] for pod in pods]
        assert volumes == [{"claimName": claim["metadata"]["name"]}] * 2


def test_only_the_task_managers_claim_gpus_and_they_have_shared_memory():
    for job_manager, task_manager, *_ in (session_pods(), operator_pods()):
        assert "nvidia.com/gpu" not in str(job_manager)
        assert task_manager["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 1
        assert mounted(task_manager)["/dev/shm"]["emptyDir"]["medium"] == "Memory"


def test_the_flink_deployment_suits_the_operator_and_the_example():
    (deployment,) = kubernetes_objects("FlinkDeployment")
    options, job = deployment["spec"]["flinkConfiguration"], deployment["spec"]["job"]
    assert all(isinstance(value, str) for value in options.values())
    Options({key: value for key, value in options.items() if key.startswith("gpu.")})
    assert options["execution.submit-failed-job-on-application-error"] == "false"
    assert {pod["spec"]["containers"][0]["name"] for pod in operator_pods()} == {"flink-main-container"}

    *sources, usrlib = re.search(r"^COPY (.+)", (ROOT / "docs/kubernetes.md").read_text(), re.M)[1].split()
    copied = {usrlib + Path(source).name for source in sources}
    assert copied == {job["jarURI"].removeprefix("local://"), options["python.files"]}
    assert (ROOT / "examples/java/src/main/java" / f"{job['entryClass'].replace('.', '/')}.java").exists()


def test_the_network_policy_admits_only_the_cluster_its_clients_and_the_operator():
    (policy,) = (item["spec"] for item in kubernetes_objects("NetworkPolicy"))

    def selects(selector, labels):
        return selector.get("matchLabels", {}).items() <= labels.items()

    def admits(labels, port, namespace="own"):
        """By Kubernetes' rules, in which a missing list or selector allows everything."""
        home = {"matchLabels": {"kubernetes.io/metadata.name": "own"}}
        return any(
            selects(peer.get("podSelector", {}), labels)
            and selects(peer.get("namespaceSelector", home), {"kubernetes.io/metadata.name": namespace})
            for rule in policy["ingress"]
            if port in [item["port"] for item in rule.get("ports") or [{"port": port}]]
            for peer in rule.get("from") or [{"namespaceSelector": {}}]
        )

    *members, demo = (pod["metadata"]["labels"] for pod in [*operator_pods(), *session_pods()])
    operator = {"app.kubernetes.io/name": "flink-kubernetes-operator"}
    for labels in members:
        assert selects(policy["podSelector"], labels)
        assert admits(labels, 6123) and admits(labels, 40000) and not admits(labels, 8081, "other")
    assert admits(demo, 8081) and not admits(demo, 6123) and not admits(demo, 8081, "other")
    assert admits(operator, 8081, "flink-operator") and not admits(operator, 8081, "other")
    assert not admits({}, 8081) and not admits({}, 8081, "flink-operator")
