"""Searches of a table that changes, with filters, against SciPy."""

from importlib import import_module

import numpy as np
import pyarrow as pa
import pytest
import torch
from scipy.spatial.distance import cdist

import flink_gpu as gpu
from flink_gpu.compute.linalg import batch_functions, filtered
from flink_gpu.runtime import counters
from flink_gpu.runtime.batches import arrow_from_dense
from flink_gpu.runtime.devices import Device
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.blocks import REMOVES
from flink_gpu.storage.cache import BlockCache
from flink_gpu.storage.table_rows import StoredRows
from tests.support.stores import read, write

SIZE = {"level": "device", "block_bytes": 4000}


def rows(random, ids):
    tenants = random.choice(["large", "small", "tiny"], len(ids), p=[0.8, 0.19, 0.01])
    vectors = arrow_from_dense(random.normal(size=(len(ids), 6)).astype("f4") + 20)
    return {"id": ids, "v": vectors, "tenant": tenants, "shard": (ids % 3).astype("i1")}


def search(table, queries, *wanted, k=4, metric="l2", where=None, **keywords):
    # `make test-card` installs nothing, so a card's machine may lack sqlglot.
    tree = where and import_module("flink_gpu.storage.predicate_text").parse_predicate(where)
    given = torch.tensor(queries, device=table.device.torch)
    return batch_functions.neighbors(
        given, *wanted, corpus=table, vector="v", id="id", k=k, metric=metric, where=tree, **keywords
    )


@pytest.mark.parametrize(
    ("metric", "budget", "workspace"),
    [("cosine", 1 << 24, 2000), ("l2", 1 << 24, 2000), ("l2", 0, 2000), ("l2", 1 << 24, 1 << 20)],
)
def test_each_version_is_searched_exactly_with_and_without_filters(
    tmp_path, monkeypatch, device, metric, budget, workspace
):
    random, store = np.random.default_rng(0), BlockStore(str(tmp_path))
    cache = BlockCache(device_budget=budget, host_budget=budget)
    monkeypatch.setattr(filtered, "workspace_bytes", lambda _: workspace)
    manifest = write(store, rows(random, np.arange(400)), key=("id",), **SIZE)
    queries = random.normal(size=(6, 6)).astype("f4") + 20
    tenants, shards = ["large", "large", "small", "tiny", "nobody", "small"], [0, 1, 2, 0, 0, 256]
    for _ in range(3):
        now = read(store).to_pydict()
        ids, tenant, shard = (np.array(now[name]) for name in ("id", "tenant", "shard"))
        distances = cdist(queries, now["v"], "cosine" if metric == "cosine" else "euclidean")
        same_tenant, same_shard = tenant == np.c_[tenants], shard == np.c_[shards]
        table = StoredRows(manifest, cache, Device.parse("cuda:0" if device == "cuda" else device))
        for allowed, match, where in [
            (True, {}, None),
            (ids >= 30, {}, "id >= 30"),
            (ids < 9, {}, "id < 9"),
            (same_tenant, {"tenant": tenants}, None),
            (same_tenant & same_shard & (ids > 99), {"tenant": tenants, "shard": shards}, "id > 99"),
        ]:
            wanted, keywords = map(pa.array, match.values()), {"match": list(match), "columns": ["tenant"]}
            parents, found, _, _, payload = search(
                table, queries, *wanted, metric=metric, where=where, **keywords
            )
            masked = np.where(allowed, distances, np.inf)
            best = [[at for at in np.argsort(row)[:4] if row[at] < np.inf] for row in masked]
            expected = [
                (q, *((ids[at], tenant[at]) if own else (None, None)))
                for q, own in enumerate(best)
                for at in own or [0]
            ]
            assert list(zip(parents, found.to_pylist(), payload.to_pylist(), strict=True)) == expected
        # The best rows are the ones to go, or to change.
        changed = np.unique([*ids[np.argsort(distances)[:, :2]].ravel(), *random.integers(0, 450, 20)])
        change = rows(random, changed) | {REMOVES: random.random(len(changed)) < 0.5}
        manifest = write(store, change, mode="upsert", **SIZE)


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_many_small_tenants_never_see_one_another(tmp_path, monkeypatch, device, dtype):
    monkeypatch.setattr(filtered, "workspace_bytes", lambda _: 40_000)
    random = np.random.default_rng(0)
    tenants, asking = random.geometric(0.08, 600), random.integers(0, 50, 70)
    points, queries = random.integers(-2, 3, (600, 3)).astype(dtype), random.integers(-2, 3, (70, 3))
    if dtype == "f4":
        points[::7], points[::11] = np.nan, np.inf
    columns = {"id": np.arange(600), "tenant": tenants, "v": arrow_from_dense(points)}
    manifest = write(BlockStore(str(tmp_path)), columns, **SIZE)
    table = StoredRows(manifest, None, Device.parse("cuda:0" if device == "cuda" else device))
    found = search(table, queries.astype("f4"), pa.array(asking), match=["tenant"])[1]
    distances = np.where(tenants == np.c_[asking], cdist(queries, points), np.inf)
    best = [[at for at in np.argsort(row, kind="stable")[:4] if row[at] < np.inf] for row in distances]
    assert found.to_pylist() == [at for own in best for at in own or [None]]


def test_a_new_version_uploads_only_its_new_rows(tmp_path):
    random, store = np.random.default_rng(0), BlockStore(str(tmp_path))
    cache, queries = BlockCache(device_budget=1 << 24, host_budget=1 << 24), np.ones((1, 6), "f4")

    def uploaded(manifest):
        with counters.counting(counts := counters.Counters(float)):
            search(StoredRows(manifest, cache, Device.parse("simulated:0")), queries)
        return counts["bytesToDevice"] // (6 * 4)

    assert uploaded(write(store, rows(random, np.arange(1000)), key=("id",), **SIZE)) == 1000
    assert uploaded(write(store, rows(random, np.arange(0, 1000, 100)), mode="upsert", **SIZE)) == 10


def test_a_vector_of_another_length_does_no_harm_once_it_is_deleted(tmp_path):
    store, vectors = BlockStore(str(tmp_path)), [[float(n), 0.0] for n in range(20)]
    manifest = write(store, {"id": np.arange(22), "v": [[1.0], None, *vectors]}, key=("id",), **SIZE)
    with pytest.raises(gpu.DataError, match="after vectors of 1"):
        search(StoredRows(manifest), [[0.0, 0.0]])
    manifest = write(store, {"id": [0], REMOVES: [True]}, mode="upsert", **SIZE)
    assert search(StoredRows(manifest), [[0.0, 0.0]])[1].to_pylist() == [2, 3, 4, 5]
