"""What everything else on a card rests on."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch

import flink_gpu as gpu
from flink_gpu.kernels import kmeans, knn_bounds, selftest
from flink_gpu.runtime import counters, memory
from flink_gpu.runtime.batches import arrow_from_dense
from flink_gpu.runtime.devices import Device
from flink_gpu.worker import account, ring
from tests.support.sessions import open_session, stage

pytestmark = pytest.mark.gpu


def test_a_context_opens_and_cupy_runs_in_it():
    assert {(found.problem, found.cupy_problem) for found in gpu.devices()[1:]} == {(None, None)}


@pytest.mark.parametrize("check", selftest.CHECKS)
def test_the_doctors_kernels_run(check):
    assert selftest.CHECKS[check](Device("cuda"))


def test_the_fused_kernel_of_knn_is_in_use():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the card has no TF32 tensor cores")
    assert knn_bounds.fused_kernel_works(torch.device("cuda", 0))


def test_the_fused_kernels_of_k_means_are_in_use():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the card has no TF32 tensor cores")
    assert kmeans.fused_kernels_work(torch.device("cuda", 0))


def test_more_than_the_card_has_is_refused_and_the_worker_goes_on():
    def greedy(x):
        if x.is_cuda:
            torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device=x.device)
        return -x

    row, greed = pa.record_batch({"x": [1.0]}), stage(greedy, ["x"], {"x": "DOUBLE"}, library="torch")
    with open_session(row.schema, [greed], device="cuda") as refused, pytest.raises(gpu.OutOfMemoryError):
        refused.call(row)
    with open_session(row.schema, [greed], device="auto") as session:
        assert session.call(row)["x"].to_pylist() == [-1]
    assert "out of memory" in session.metrics["deviceReason"] and not session.grant["cold"]


@pytest.mark.pretend_gpu
def test_a_ring_that_cannot_be_locked_is_counted_and_not_unlocked(monkeypatch):
    monkeypatch.setattr(torch.cuda.cudart(), "cudaHostRegister", lambda *_: 2)
    monkeypatch.setattr(torch.cuda.cudart(), "cudaHostUnregister", pytest.fail)
    unlockable, counted = ring.Ring("", 1, 64, np.zeros(128, np.uint8)), Counter()
    with counters.counting(counted), ring.page_locked(unlockable, Device("cuda")):
        assert counted["unlockedRings"] == 1


def test_the_ring_is_locked_and_carries_values_both_ways():
    vectors = np.random.default_rng(0).random((40_000, 128), np.float32)
    rows = pa.record_batch({"v": arrow_from_dense(vectors)})
    doubling = stage(lambda v: 2 * v, ["v"], {"v": "ARRAY<FLOAT>"}, library="torch")
    for _ in range(2):  # The second ring may be mapped where the first was.
        with open_session(rows.schema, [doubling], device="cuda") as session:
            assert session.call(rows)["v"].combine_chunks().equals(arrow_from_dense(2 * vectors))
            assert session.metrics["bytesToDevice"] == session.metrics["bytesFromDevice"] == vectors.nbytes
            assert "unlockedRings" not in session.metrics


@pytest.mark.real_card
@pytest.mark.torch_internals
def test_cupy_draws_on_torchs_pool_and_within_its_limit():
    device = Device("cuda")
    memory.apply_limit(device, 512 << 20)
    try:
        import cupy

        before = torch.cuda.memory_allocated()
        values = cupy.random.random(1 << 20)
        assert torch.cuda.memory_allocated() - before >= values.nbytes
        assert (cupy.diff(cupy.sort(values)) >= 0).all()
        with pytest.raises(Exception) as failure:
            cupy.zeros(1 << 30, cupy.uint8)
        assert memory.is_out_of_memory(failure.value)
    finally:
        memory.apply_limit(device, None)
        account.release_unused(device, with_scratch=True)
