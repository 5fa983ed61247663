import subprocess
import sys

import pytest

import flink_gpu as gpu
from flink_gpu.runtime.discovery import DeviceInfo
from flink_gpu.runtime.dispatch import choose_device

NONE = [DeviceInfo("cuda", "no GPU", problem="no NVIDIA driver is installed")]
MIXED = [
    DeviceInfo("cuda:0", "old card", problem="torch cannot run on it"),
    DeviceInfo("cuda:1", "card", cupy_problem="CuPy is missing"),
    DeviceInfo("cuda:2", "card"),
]


def test_auto_falls_back_with_the_reason():
    decision = choose_device("auto", lambda: NONE)
    assert (str(decision.device), decision.is_fallback) == ("cpu", True)
    assert decision.reason == "no NVIDIA driver is installed"


@pytest.mark.parametrize(
    ("request_", "gpus", "reason"),
    [
        ("cuda", NONE, "no NVIDIA driver"),
        ("cuda:1", NONE, "no NVIDIA driver"),
        ("cuda:0", MIXED, "cuda:0: torch cannot run"),
        ("cuda:7", MIXED, "the GPUs here are cuda:0, cuda:1, cuda:2"),
    ],
)
def test_cuda_fails_where_there_is_none(request_, gpus, reason):
    with pytest.raises(gpu.DeviceError, match=reason):
        choose_device(request_, lambda: gpus)


def test_the_cpu_and_small_work_never_look_for_a_gpu():
    assert not choose_device("cpu", pytest.fail).is_fallback
    assert choose_device("auto", pytest.fail, stay_on_cpu="too small").reason == "too small"
    assert str(choose_device("cuda", lambda: MIXED, stay_on_cpu="too small").device) == "cuda:1"


def test_subtasks_spread_over_the_gpus_that_suit_them():
    def spread(**keywords):
        return [choose_device("auto", lambda: MIXED, subtask=i, **keywords).device.index for i in range(4)]

    assert spread() == [1, 2, 1, 2]
    assert spread(needs_cupy=True) == [2] * 4
    assert spread(load={"cuda:2": 1}) == [1] * 4


def test_devices_agrees_with_torch():
    import torch

    cpu, *gpus = gpu.devices()
    assert cpu.name == "cpu" and cpu.usable and gpus
    assert any(found.usable for found in gpus) == torch.cuda.is_available()


def test_importing_starts_neither_a_jvm_nor_torch():
    program = "import sys, flink_gpu, flink_gpu.cli.main; flink_gpu.devices(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert not {"torch", "cupy", "pyflink.java_gateway"} & set(loaded.stdout.split())
