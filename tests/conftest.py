import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

# The tests' JVMs are short-lived, so the optimising compiler and parallel collector only cost time.
os.environ.setdefault("JVM_ARGS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
# Otherwise an environment made without gpu.environment serves UDFs on all network interfaces.
os.environ["_python_worker_execution_mode"] = "process"  # noqa: SIM112
# The S3 tests use a local server, and the AWS libraries must look for nothing else.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# A script's background command starts with Ctrl-C ignored, and the tests that press it would wait in vain.
signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).parent.parent
IS_PRETEND = "tests.pretend_gpu.runtime" in sys.modules


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, keep each folder's tests, and all that share the cluster, in one process."""
    for item in items:
        shares_cluster = "cluster" in item.fixturenames
        item.add_marker(
            pytest.mark.xdist_group("shared-cluster" if shares_cluster else item.path.parent.name)
        )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no usable GPU")
    if item.get_closest_marker("pretend_gpu") and not IS_PRETEND:
        pytest.skip("it looks inside the pretend GPU")
    if item.get_closest_marker("real_card") and IS_PRETEND:
        pytest.skip("the pretend GPU lacks what it needs")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each device's name."""
    return request.param


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets."""
    folder = Path(os.environ.get("FLINK_GPU_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no data sets in {folder}; set FLINK_GPU_DATA")
    return folder


@pytest.fixture(scope="session")
def tables_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@pytest.fixture(scope="session")
def make_env(tables_folder):
    """Makes embedded environments, all in the one JVM that starts with the first."""
    from flink_gpu.operators.environment import environment

    def make(parallelism=2, *, config=None, **keywords):
        config = {"gpu.persist.dir": tables_folder, **(config or {})}
        return environment(parallelism, config=config, **keywords)

    return make


@pytest.fixture(scope="session")
def t_env(make_env):
    """A shared batch environment of parallelism 2. Tests that change settings make their own."""
    return make_env()


@pytest.fixture(scope="session")
def predicting_env(t_env, make_env):
    """For ML_PREDICT: `t_env`, or a streaming environment on Flink 2.2, which has it only there."""
    from tests.support.flink import IS_FLINK_2_2

    return make_env(streaming=True) if IS_FLINK_2_2 else t_env


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, tables_folder):
    """A JobManager and two TaskManager processes of two slots each. Tests leave it as they found it."""
    from flink_gpu.cluster.local import LocalCluster

    config = {
        "gpu.persist.dir": str(tables_folder),
        "env.java.opts.jobmanager": os.environ["JVM_ARGS"],
        "env.java.opts.taskmanager": os.environ["JVM_ARGS"],
        "taskmanager.load-balance.mode": "SLOTS",
    }
    folder = tmp_path_factory.mktemp("cluster")
    with LocalCluster.start(folder, task_managers=2, slots=2, port=0, config=config) as running:
        yield running


@pytest.fixture(scope="session")
def cluster_env(make_env, cluster):
    return make_env(cluster=cluster.address)


@pytest.fixture
def small_disk(tmp_path):
    """Mounts a file system of a given size, such as "64m"."""
    mounted = []

    def mount(size):
        folder = tmp_path / f"disk-{len(mounted)}"
        folder.mkdir()
        command = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]
        if subprocess.run(command, capture_output=True).returncode:
            pytest.skip("mounting a small file system needs root")
        mounted.append(folder)
        return folder

    yield mount
    for folder in mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def bucket():
    """The URI of a folder on a local S3 server, and a function that lists its keys."""
    from tests.support.s3 import s3_server

    with s3_server() as running:
        yield running
