import logging
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import scipy.sparse
import torch
from threadpoolctl import threadpool_info

from flink_gpu.compute.linalg import block_math
from flink_gpu.compute.linalg.sparse import Csr
from flink_gpu.compute.linalg.threads import map_tiles
from flink_gpu.kernels import kmeans, knn_bounds
from flink_gpu.kernels.matmul import matmul, sgemm
from tests.conftest import ROOT
from tests.support.host_cuda import column_major_sgemm


def test_precision_holds_while_another_thread_flips_the_tf32_switch(device):
    stop = threading.Event()

    def flip():
        while not stop.wait(1e-4):
            torch.set_float32_matmul_precision("medium")
            stop.wait(1e-4)
            torch.set_float32_matmul_precision("high")

    left, identity = torch.full((512, 512), 1024.5, device=device), torch.eye(512, device=device)
    flipper = threading.Thread(target=flip)
    torch.set_float32_matmul_precision("high")
    flipper.start()
    try:
        products = [matmul(left, identity) for _ in range(10)]
    finally:
        stop.set()
        flipper.join()
        torch.set_float32_matmul_precision("highest")
    assert all(torch.equal(product, left) for product in products)


@pytest.mark.parametrize("shape", [(5, 3, 4), (1, 3, 4), (5, 1, 4), (5, 3, 1), (1, 1, 1)])
def test_products_of_every_memory_layout(device, shape):
    def layouts(rows, columns):
        wide = torch.randn(2 * rows, 2 * columns)
        return torch.randn(rows, columns), torch.randn(columns, rows).T, wide[::2, :columns]

    for left in layouts(*shape[:2]):
        for right in layouts(*shape[1:]):
            torch.testing.assert_close(sgemm(column_major_sgemm, left, right), left @ right)
            torch.testing.assert_close(matmul(left.to(device), right.to(device)).cpu(), left @ right)


@pytest.mark.parametrize(("density", "width"), [(0.2, 1), (0.2, 3), (0, 2)])
def test_the_sparse_products_that_a_gpu_uses_match_scipy(device, density, width):
    matrix = scipy.sparse.random_array((30, 20), density=density, format="coo", random_state=0)
    parts = (torch.tensor(part, device=device) for part in (matrix.row, matrix.col, matrix.data))
    block = Csr.from_entries_by_sorting(*parts, matrix.shape)
    dense = torch.randn(30, width, dtype=torch.float64, device=device)
    host = dense.cpu().numpy()
    np.testing.assert_allclose(block.times_in_torch(dense[:20]).cpu(), matrix @ host[:20])
    np.testing.assert_allclose(block.transposed_times_in_torch(dense).cpu(), matrix.T @ host)


def test_a_shelf_streams_the_blocks_that_do_not_fit(device, monkeypatch):
    room = iter([True, False, False])
    monkeypatch.setattr(block_math, "has_room", lambda device, size: next(room))
    parts = torch.arange(6.0).split(2)
    shelf = block_math.Shelf(torch.device(device), parts)
    assert [part.device.type for part in shelf._items] == [device, "cpu", "cpu"]
    for _ in range(2):
        assert [(part.device.type, part.tolist()) for part in shelf] == [(device, p.tolist()) for p in parts]


def test_tiles_on_threads_keep_their_order_and_restore_the_libraries():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        limits = [library["num_threads"] for library in threadpool_info()]
        results = list(map_tiles(lambda n: (n, torch.get_num_threads()), range(20), torch.device("cpu")))
        assert results == [(n, 1) for n in range(20)]
        with pytest.raises(ZeroDivisionError):
            list(map_tiles(lambda n: 1 / n, range(20), torch.device("cpu")))
        assert [library["num_threads"] for library in threadpool_info()] == limits
    finally:
        torch.set_num_threads(before)


INTERPRETED = """
import torch
from flink_gpu.compute.linalg import knn
from flink_gpu.kernels import kmeans, knn_bounds, knn_triton
from tests.linalg.searching import nearest

assert knn_bounds.fused_kernel_works(torch.device("cpu"))
assert kmeans.fused_kernels_work(torch.device("cpu"))

torch.manual_seed(0)
base = torch.rand(1, 20) + 1
queries, corpus = base + torch.randn(9, 20) * 1e-3, base + torch.randn(1300, 20) * 1e-3
corpus[::2] = torch.randn(650, 20)
corpus[7, 3] = torch.nan
for metric in ("cosine", "dot", "l2"):
    knn.write_bounds = knn_bounds.write_reference_bounds
    expected = nearest(queries, [corpus], 5, metric)
    knn.write_bounds = knn_triton.write_bounds
    assert torch.equal(nearest(queries, [corpus], 5, metric)[1], expected[1]), metric
"""


def test_the_fused_kernel_in_tritons_interpreter():
    pytest.importorskip("triton")
    # Triton reads the switch when it is imported.
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, "-c", INTERPRETED], env=environment, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_the_fused_kernels_are_used_on_a_gpu_with_tensor_cores():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the GPU has no TF32 tensor cores")
    assert knn_bounds.fused_kernel_works(torch.device("cuda", 0))
    assert kmeans.fused_kernels_work(torch.device("cuda", 0))


def test_a_fused_kernel_that_gives_other_bounds_is_refused_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr("flink_gpu.kernels.knn_triton.write_bounds", lambda *arguments: arguments[-1].zero_())
    with caplog.at_level(logging.WARNING):
        assert not knn_bounds.fused_kernel_works.__wrapped__(torch.device("cpu"))
    assert "disagreed with the reference" in caplog.text
