"""`flink-gpu doctor`, and the search for GPUs, where a driver is present but something is wrong."""

import os
import subprocess
import sys

import pyarrow as pa
import pytest

import flink_gpu as gpu
from flink_gpu.worker import supervisor
from tests.support.sessions import eventually, open_session, own_pool, stage

pytestmark = [pytest.mark.gpu, pytest.mark.pretend_gpu]
FAULTS = {
    "old driver": "torch.cuda.is_available = lambda: False",
    "old card": "torch.ones = failing('CUDA error: no kernel image is available')",
    "no compiler": "triton.runtime.interpreter.GridExecutor.__call__ = failing('Failed to find C compiler.')",
    "no cuRAND": "cupy.random.random = failing('libcurand.so.10: cannot open shared object file')",
    "full card": "if os.path.exists(__file__ + '.full'): torch.ones = failing('CUDA error: out of memory')",
}


@pytest.fixture
def fault(tmp_path, monkeypatch):
    """Gives the processes that start from now on a pretend GPU with these faults."""

    def install(*names):
        lines = [
            "from tests.pretend_gpu import runtime",
            "runtime.install()",
            "import cupy, os, torch, triton",
        ]
        lines += [
            "failing = lambda text: unittest.mock.Mock(side_effect=RuntimeError(text))",
            "import unittest.mock",
        ]
        (tmp_path / "sitecustomize.py").write_text("\n".join([*lines, *map(FAULTS.get, names)]))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        return tmp_path / "sitecustomize.py"

    return install


def doctor():
    program = "from flink_gpu.cli.main import main; main()"
    return subprocess.run([sys.executable, "-c", program, "doctor"], capture_output=True, text=True)


def test_it_launches_each_kind_of_kernel():
    found = doctor()
    lines = [" ".join(line.split()) for line in found.stdout.splitlines()]
    assert found.returncode == 0
    assert {f"cuda:0 {name} ok ran" for name in ("Triton", "CuPy", "page-locked copy")} <= set(lines)


@pytest.mark.parametrize(
    ("faults", "repairs"),
    [
        (["old driver"], ["the driver supports CUDA"]),
        (["no compiler", "no cuRAND"], ["apt-get install gcc", "pip install 'cupy-cuda"]),
    ],
)
def test_it_fails_and_names_the_repair(fault, faults, repairs):
    fault(*faults)
    found = doctor()
    assert found.returncode == 1 and all(repair in found.stdout for repair in repairs)


def test_a_card_that_torch_was_not_built_for_needs_another_torch(fault):
    fault("old card")
    card = gpu.devices()[1]
    assert not card.usable and not card.may_recover and "install" in card.repair


def test_a_card_that_was_full_is_looked_at_again(fault):
    marker = fault("full card").with_suffix(".py.full")
    marker.touch()
    negating = stage(lambda x: -x, ["x"], {"x": "DOUBLE"})
    with own_pool() as pool:

        def granted():
            with open_session(
                pa.schema({"x": pa.float64()}), [negating], device="auto", keywords=pool
            ) as session:
                return session.grant

        assert "out of memory" in granted()["reason"]
        marker.unlink()
        assert eventually(lambda: granted()["device"] == "cuda:0", seconds=10 * supervisor.REPROBE_SECONDS)
