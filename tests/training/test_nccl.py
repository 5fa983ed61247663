"""What can be shown of NCCL's handling without a card."""

import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from flink_gpu.distributed import rendezvous

pytestmark = pytest.mark.torch_internals
SECOND_GPU = torch.device("cuda", 1)


def test_a_rank_binds_nccl_to_its_own_gpu_not_to_that_of_its_number(monkeypatch):
    class CalledError(Exception):
        pass

    def stop(*_, device_id=None, **__):
        raise CalledError(device_id)

    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(dist, "init_process_group", stop)
    group = rendezvous._default_group("nccl", dist.HashStore(), 0, 1, "127.0.0.1", SECOND_GPU, 10)
    with pytest.raises(CalledError, match="cuda:1"), group:
        pass


def test_nccls_timeout_is_a_failure_of_the_collective_not_of_the_rank_that_waited():
    assert rendezvous.is_collective_failure(RuntimeError("NCCL operation timed out"))
    assert not rendezvous.is_collective_failure(RuntimeError("shapes cannot be multiplied"))


@pytest.mark.gpu
@pytest.mark.pretend_gpu
@pytest.mark.parametrize("is_stuck", [True, False])
def test_a_collective_that_a_rank_has_left_is_aborted_only_if_it_is_stuck(monkeypatch, is_stuck):
    asked, aborted = threading.Event(), threading.Event()
    monkeypatch.setattr(rendezvous, "_STUCK_SECONDS", 0.01)
    monkeypatch.setattr(torch.cuda.Event, "query", lambda _: asked.set() or not is_stuck)
    try:
        with rendezvous.aborting_when_deserted(
            SimpleNamespace(is_deserted=lambda: True), SECOND_GPU, aborted.set
        ):
            assert asked.wait(20)
    except dist.DistBackendError:
        assert is_stuck and aborted.is_set()
    else:
        assert not is_stuck and not aborted.is_set()
