"""What a rank does when its GPU is too small."""

from types import SimpleNamespace

import pytest
import torch

from flink_gpu.compute.embeddings.jobs import _within_memory
from flink_gpu.runtime.devices import Device


def run(fits_after, *, may_use_cpu=True, can_retry=True):
    """Return the devices that were tried, and the fallbacks that were noted."""
    tried, noted = [], []
    gang = SimpleNamespace(
        device=torch.device("cuda", 0),
        placement=Device("cuda"),
        device_reason="usable",
        note_fallback=noted.append,
    )

    def attempt(device, reason):
        tried.append(device.type)
        if len(tried) <= fits_after and device.type == "cuda":
            raise torch.OutOfMemoryError

    _within_memory(gang, attempt, may_use_cpu, lambda: can_retry)
    return tried, noted


def test_takes_the_cpu_where_the_gpu_is_too_small():
    assert run(0) == (["cuda"], [])
    assert run(1) == (["cuda", "cpu"], ["the embeddings do not fit on cuda:0"])


@pytest.mark.parametrize("limit", ["may_use_cpu", "can_retry"])
def test_fails_where_the_gpu_was_demanded_or_work_is_done(limit):
    with pytest.raises(torch.OutOfMemoryError):
        run(9, **{limit: False})
