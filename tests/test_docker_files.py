"""What can be checked without a Docker engine: the compose files, the build context and the entry point."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from flink_gpu.operators.cluster_config import SHARED_OPTIONS, parse_options

ROOT = Path(__file__).parent.parent
DOCKERFILE = (ROOT / "docker" / "Dockerfile").read_text()


@pytest.fixture(scope="module")
def compose():
    """Returns the services as Compose resolves them from the given files."""
    for command in (["docker", "compose"], ["docker-compose"]):
        if (
            shutil.which(command[0])
            and not subprocess.run([*command, "version"], capture_output=True).returncode
        ):
            break
    else:
        pytest.skip("Docker Compose is not installed (conda-forge has it as docker-compose)")

    def services(*files, **variables):
        flags = [part for file in files for part in ("-f", file)]
        reply = subprocess.check_output(
            [*command, *flags, "--profile", "demo", "config", "--format", "json"],
            cwd=ROOT,
            env={"PATH": os.environ["PATH"], "HOME": str(Path.home()), **variables},
        )
        return json.loads(reply)["services"]

    return services


def container_options(environment, conf_dir):
    """The configuration that the entry point gives a command in a container with this environment."""
    command = [sys.executable, ROOT / "docker" / "entrypoint.py", "cat", conf_dir / "config.yaml"]
    environment = {**os.environ, **environment, "FLINK_CONF_DIR": str(conf_dir)}
    return parse_options(subprocess.check_output(command, env=environment, text=True))


def test_the_cluster_shares_its_tables_and_publishes_only_on_loopback(compose, tmp_path):
    services = compose("docker-compose.yml", TASK_MANAGERS="3")
    folder = container_options(services["demo"]["environment"], tmp_path)["gpu.persist.dir"]
    for service in services.values():
        assert [(v["source"], v["target"]) for v in service["volumes"]] == [("tables", folder)]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert service["user"] == re.search(r"^USER (.+)", DOCKERFILE, re.M)[1] != "0:0"
    task_manager = services["taskmanager"]
    assert (task_manager["deploy"]["replicas"], int(task_manager["shm_size"])) == (3, 1 << 30)
    assert task_manager["healthcheck"]["test"] and services["jobmanager"]["healthcheck"]["test"]
    assert services["demo"]["command"] == ["flink-gpu", "demo", "--cluster", "jobmanager:8081"]


def test_the_gpu_override_adds_to_the_configuration(compose, tmp_path):
    services = compose("docker-compose.yml", "docker-compose.gpu.yml", GPUS_PER_TASK_MANAGER="2")
    task_manager = services["taskmanager"]
    options = container_options(task_manager["environment"], tmp_path)
    assert (options["external-resources"], options["external-resource.gpu.amount"]) == ("gpu", 2)
    claims = Path(options["external-resource.gpu.param.discovery-script.args"].split()[-1])
    assert {v["target"] for v in task_manager["volumes"]} == {options["gpu.persist.dir"], str(claims.parent)}
    assert task_manager["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert {service["build"]["args"]["EXTRAS"] for service in services.values()} == {"[cuda12]"}


def test_containers_get_the_local_clusters_options(tmp_path):
    options = container_options({"JOB_MANAGER_RPC_ADDRESS": "jm", "FLINK_PROPERTIES": "a: {b: 1}"}, tmp_path)
    assert parse_options(SHARED_OPTIONS.read_text()).items() <= options.items()
    assert (options["rest.address"], options["a.b"]) == ("jm", 1)


def test_everything_that_the_image_copies_is_in_its_context():
    sources = [s for line in re.findall(r"^COPY (?!--from)(.+) \S+$", DOCKERFILE, re.M) for s in line.split()]
    assert set(sources) == set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / source).exists() for source in sources)


def test_the_kubernetes_pods_share_the_tables_folder(tmp_path):
    (manifest,) = re.findall(
        r"```yaml\n(apiVersion.*?)```", (ROOT / "docs" / "kubernetes.md").read_text(), re.S
    )
    objects = list(yaml.safe_load_all(manifest))
    (environment,) = (item["data"] for item in objects if item["kind"] == "ConfigMap")
    folder = container_options(environment, tmp_path)["gpu.persist.dir"]
    pods = [item["spec"]["template"]["spec"] for item in objects if item["kind"] in ("Deployment", "Job")]
    mounts = [[mount["mountPath"] for mount in pod["containers"][0].get("volumeMounts", [])] for pod in pods]
    assert [folder in paths for paths in mounts] == [False, True, True]
