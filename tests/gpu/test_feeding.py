"""How much the host does for each block: operations, waits and uploads."""

import threading

import numpy as np
import pyarrow as pa
import pytest
import torch

from flink_gpu.compute.linalg import batch_functions, kmeans
from flink_gpu.compute.linalg.row_matrix import RowLayout, RowMatrix
from flink_gpu.compute.linalg.sparse import Csr
from flink_gpu.compute.recommend import als
from flink_gpu.compute.training.context import INPUT
from flink_gpu.compute.training.running import load_result, run_loop
from flink_gpu.distributed.collectives import Group
from flink_gpu.runtime.batches import arrow_from_dense
from flink_gpu.runtime.devices import Device
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.cache import BlockCache
from flink_gpu.storage.table_rows import StoredRows
from tests.linalg.searching import nearest
from tests.support.sessions import open_session, persist_to, read_all, run_alone, stage

pytestmark = [pytest.mark.gpu, pytest.mark.pretend_gpu]
GPU = torch.device("cuda", 0)
X = np.random.default_rng(0).standard_normal((4096, 32)).astype(np.float32)
ROWS = pa.record_batch({"id": np.arange(len(X)), "v": arrow_from_dense(X)})


def resident(folder, blocks):
    """A table whose blocks are all cached, each by itself: the budget is too small to join any."""
    # The host has room for the ids, but not for the vectors.
    cache = BlockCache(device_budget=int(1.5 * ROWS.nbytes), host_budget=ROWS["id"].nbytes)
    return StoredRows(persist_to(folder, ROWS, blocks), cache, Device("cuda"))


def test_a_batch_takes_a_few_operations_and_waits_in_a_session(tmp_path):
    def counts(v):
        from tests.pretend_gpu.streams import counts

        return v[:, 0], [counts["operations"]] * len(v), [counts["waits"]] * len(v)

    counting = stage(counts, ["v"], {"x": "FLOAT", "operations": "INT", "waits": "INT"}, library="torch")
    with open_session(ROWS.schema, [counting], {"gpu.batch.max-rows": "128"}, device="cuda") as session:
        found = session.call(ROWS)[::128]
    # The upload, the result's copy and the download; and each thread waits before and after its part.
    assert max(np.diff(found["operations"])) <= 3 and max(np.diff(found["waits"])) <= 6


def test_copies_go_on_while_a_function_computes(tmp_path):
    class Watching:
        """Its second call only ends once later blocks have gone up and its first result has come down."""

        calls = 0

        def __call__(self, v):
            from flink_gpu.runtime import counters

            self.calls += 1
            counters, pause = counters._current.get(), threading.Event()
            for _ in range(500 * (self.calls == 2)):
                if counters["bytesToDevice"] > 2.5 * v.nbytes and counters["bytesFromDevice"]:
                    break
                pause.wait(0.01)
            else:
                assert self.calls != 2, "nothing was copied meanwhile"
            return v

    table = persist_to(tmp_path, ROWS, level="host")
    with open_session(
        table, [stage(Watching, ["v"], {"v": "ARRAY<FLOAT>"}, library="torch")], device="cuda"
    ) as session:
        assert read_all(session).combine_chunks() == pa.Table.from_batches([ROWS])


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_a_search_waits_as_often_for_many_blocks_as_for_few_and_reads_none_again(
    tmp_path, counted, monkeypatch, metric
):
    query, costs = torch.tensor(X[70:71], device=GPU), {}
    for blocks in (4, 32):
        corpus = resident(tmp_path, blocks)

        def search(corpus=corpus):
            _, ids, *_ = batch_functions.neighbors(
                query, corpus=corpus, vector="v", id="id", k=1, metric=metric
            )
            assert ids.to_pylist() == [70]

        search()
        with monkeypatch.context() as patch:
            patch.setattr(BlockStore, "read_columns", lambda *_: pytest.fail("a block was read again"))
            costs[blocks] = counted(search)
    assert costs[32][1] == costs[4][1] <= 10
    assert costs[32][0] - costs[4][0] <= 32 - 4


def test_far_apart_clusters_send_few_rows_to_rescoring(monkeypatch):
    from flink_gpu.compute.linalg import knn

    centers = 30 * np.random.default_rng(1).standard_normal((2, 32)).astype(np.float32)
    corpus = torch.tensor(X + centers[np.arange(len(X)) % 2], device=GPU)
    rescored, score = [], knn._Search._score

    def counting(search, queries, rows, vectors):
        rescored.append(rows.numel())
        return score(search, queries, rows, vectors)

    monkeypatch.setattr(knn._Search, "_score", counting)
    assert nearest(corpus[:8], [corpus], 5, "l2")[1][:, 0].tolist() == list(range(8))
    assert sum(rescored) / 8 < 250


def test_a_round_of_k_means_waits_as_often_for_many_blocks_as_for_few(tmp_path, counted):
    costs, centers = {}, torch.tensor(X[:8], device=GPU).double()
    for blocks in (4, 16):
        table = resident(tmp_path, blocks)
        layout = RowLayout(Group(), GPU, len(X))
        rows = RowMatrix(
            layout, 32, torch.float32, False, lambda table=table: (v for (v,) in table.tensors(["v"]))
        )
        kmeans._next_centers(rows, centers)
        costs[blocks] = counted(lambda rows=rows: kmeans._next_centers(rows, centers))
    assert costs[16][1] == costs[4][1] <= 3
    assert costs[16][0] - costs[4][0] <= 6 * (16 - 4)


class Encoder:
    is_repeatable = True
    rows = 0

    def __call__(self, batch):
        Encoder.rows += batch.num_rows
        return {"id": batch["id"].to_numpy(), "v": batch["v"].flatten().to_numpy().reshape(-1, 32)}


@pytest.mark.parametrize("transform", [None, Encoder()], ids=["columns", "features"])
@pytest.mark.parametrize("shuffle_buffer", [0, 2])
def test_training_reads_a_device_level_table_from_the_device(tmp_path, shuffle_buffer, transform):
    def loop(ctx):
        from tests.pretend_gpu import tensors

        uploads, copied, orders = [], tensors._copied, []

        def counting(source, target, non_blocking):
            uploads[-1] += target.size * (source is None) if target else 0
            return copied(source, target, non_blocking)

        tensors._copied = counting
        try:
            for _ in range(3):
                uploads.append(0)
                orders.append([])
                for batch in ctx.batches(500, shuffle_buffer=shuffle_buffer, transform=transform):
                    orders[-1] += batch["id"].tolist()
                    np.testing.assert_array_equal(batch["v"].cpu(), X[batch["id"].cpu()])
                    batch["v"].zero_()
        finally:
            tensors._copied = copied
        return uploads, orders

    table = {INPUT: persist_to(tmp_path, ROWS)}
    (uploads, orders), (_, on_the_cpu) = (
        load_result(run_alone(lambda gang: run_loop(gang, loop, seed=0), tmp_path, table, device=device)[0])
        for device in ("cuda", "cpu")
    )
    assert orders == on_the_cpu
    assert max(uploads[1:]) <= 8 * len(X), "only the shuffled positions go up again"


def test_als_solves_in_float32_and_never_stacks_products_of_inner_size_one(monkeypatch):
    users = torch.tensor([0, 1, 1, 1, 1, 1, 1], device=GPU)
    entries = (users, torch.arange(7, device=GPU) % 6, torch.arange(7.0, device=GPU))
    seen = []

    class Products(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, args=(), kwargs=None):
            if function.__name__ in ("bmm", "matmul", "__matmul__") and args[0].dim() == 3:
                seen.append((args[0].dtype, args[0].shape[2] > 1))
            return function(*args, **kwargs or {})

    with Products():
        als.als(Group(), GPU, lambda: [entries], (2, 6), als.AlsSettings(rank=2, iterations=1))
    assert set(seen) == {(torch.float32, True)}


def test_cusparse_gets_no_repeated_entry_and_the_transpose_is_kept(monkeypatch, counted):
    entries = ([0, 0, 0, 1, 0], [2, 1, 2, 0, 2], [1.0, 2, 3, 4, 5])
    block = Csr.from_entries(*(torch.tensor(part, device=GPU) for part in entries), (2, 3))
    make = torch.sparse_csr_tensor

    def checked(offsets, indices, *rest, **_):
        for row in indices.cpu().tensor_split(offsets.cpu()[1:-1].long()):
            assert (row.diff() > 0).all()
        return make(offsets, indices, *rest, check_invariants=False)

    monkeypatch.setattr(torch, "sparse_csr_tensor", checked)
    identity = torch.eye(2, device=GPU)
    assert block.times(torch.eye(3, device=GPU)).tolist() == [[0, 2, 9], [4, 0, 0]]
    assert block.transposed_times(identity).T.tolist() == [[0, 2, 9], [4, 0, 0]]
    assert counted(lambda: block.transposed_times(identity)) == (1, 0)
