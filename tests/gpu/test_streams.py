"""No race between streams, and no context on another GPU, whatever the user's code calls."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch

from flink_gpu.compute.training.activations import ActivationSwapper
from flink_gpu.compute.training.context import INPUT
from flink_gpu.compute.training.running import load_result, run_loop
from flink_gpu.runtime.batches import arrow_from_dense, dense_view
from tests.support.sessions import open_session, own_pool, persist_to, read_all, run_alone, stage

pytestmark = pytest.mark.gpu
X = np.random.default_rng(0).random((4096, 16), np.float32)
ROWS = pa.record_batch({"v": arrow_from_dense(X)})
VECTOR = {"w": "ARRAY<FLOAT>"}
SMALL_BATCHES = {"gpu.batch.max-rows": "256"}


def results(source, stages, options=SMALL_BATCHES):
    with open_session(source, stages, options, device="cuda") as session:
        table = session.call(ROWS) if isinstance(source, pa.Schema) else read_all(session)
    return dense_view(table["w"].combine_chunks())


def with_cupy(v):
    import cupy

    return cupy.asarray(v) * 2


def on_cupys_own_stream(v):
    import cupy

    with cupy.cuda.Stream():
        return cupy.asarray(v) * 2


def on_a_stream_that_waits_for_nothing(v):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        doubled = v * 2
    side.synchronize()
    doubled.record_stream(torch.cuda.current_stream())
    return doubled


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("fn", [with_cupy, on_cupys_own_stream, on_a_stream_that_waits_for_nothing])
def test_a_torch_function_may_call_other_libraries(tmp_path, fn, is_stored):
    source = persist_to(tmp_path, ROWS) if is_stored else ROWS.schema
    np.testing.assert_array_equal(results(source, [stage(fn, ["v"], VECTOR, library="torch")]), 2 * X)


def test_a_reversed_view_is_a_result_too():
    reversing = stage(lambda v: (v + 1)[:, ::-1], ["v"], VECTOR)
    np.testing.assert_array_equal(results(ROWS.schema, [reversing]), X[:, ::-1] + 1)


def test_a_loop_may_hand_its_batches_to_cupy(tmp_path):
    def loop(ctx):
        return sum(float(with_cupy(batch["v"]).sum()) for batch in ctx.batches(512))

    table = {INPUT: persist_to(tmp_path, ROWS)}
    total, _ = run_alone(lambda gang: run_loop(gang, loop, seed=0), tmp_path, table, device="cuda")
    assert load_result(total) == pytest.approx(2 * X.sum(), rel=1e-5)


def test_a_result_is_safe_from_the_next_call_that_fills_the_same_buffer(tmp_path):
    class Reusing:
        def __init__(self, device):
            self.buffer = torch.empty((256, 16), device=device)

        def __call__(self, v):
            return torch.mul(v, 2, out=self.buffer[: len(v)])

    reusing = stage(Reusing, ["v"], VECTOR, library="torch")
    np.testing.assert_array_equal(results(persist_to(tmp_path, ROWS), [reusing]), 2 * X)


class Lazy(torch.nn.Module):
    """The second caller uses the buffer while the first, which built it, is still inside."""

    def __init__(self):
        super().__init__()
        self.twos, self.built, self.used = None, threading.Event(), threading.Event()
        self.first = threading.Lock()

    def forward(self, v):
        if self.first.acquire(blocking=False):
            self.twos = torch.full_like(v[0], 2)
            self.built.set()
            self.used.wait(20)
        self.built.wait(20)
        try:
            return v * self.twos
        finally:
            self.used.set()


def test_sessions_share_a_module_that_builds_a_buffer_lazily():
    lazy = stage(Lazy, ["v"], VECTOR, library="torch")
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(lambda _: results(ROWS.schema, [lazy], {}), range(2)):
            np.testing.assert_array_equal(found, 2 * X)


def test_a_write_beside_an_offload_copy_is_refused_as_autograd_would():
    device = torch.device("cuda", 0)
    swapper = ActivationSwapper(device, budget=0)
    with torch.autograd.graph.saved_tensors_hooks(swapper.pack, swapper.unpack):
        hidden = torch.ones(4096, device=device, requires_grad=True) * 3
        loss = hidden.sin().sum()
    # What an in-place operation does, but for the kernel, which the pretend GPU would refuse as a race.
    torch.autograd.graph.increment_version(hidden)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.pretend_gpu
def test_work_on_the_second_gpu_opens_no_context_on_the_first(tmp_path):
    def loop(ctx):
        for batch in ctx.batches(512, shuffle_buffer=2):
            ctx.log(mean=batch["v"].mean())

    def opened(_gang):
        from tests.pretend_gpu.streams import contexts

        return contexts

    table = persist_to(tmp_path, ROWS)
    with own_pool() as pool:
        second = {"device": "cuda:1", "keywords": pool}
        with open_session(table, [stage(lambda v: v, ["v"], VECTOR)], **second) as session:
            read_all(session)
            session.request({"type": "end"})
        _, trained = run_alone(lambda gang: run_loop(gang, loop, seed=0), tmp_path, {INPUT: table}, **second)
        contexts, asked = run_alone(opened, tmp_path, **second)
    assert session.metrics["workerPid"] == trained["workerPid"] == asked["workerPid"]
    assert contexts == {1}
