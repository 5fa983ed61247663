import os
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

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    """Each device's name. The `cuda` case skips where there is no GPU."""
    if request.param == "cuda":
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no usable GPU")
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
    import flink_gpu as gpu

    def make(parallelism=2, *, config=None, **keywords):
        config = {"gpu.persist.dir": tables_folder, **(config or {})}
        return gpu.environment(parallelism, config=config, **keywords)

    return make


@pytest.fixture(scope="session")
def t_env(make_env):
    """A shared batch environment of parallelism 2. Tests that change settings make their own."""
    return make_env()
