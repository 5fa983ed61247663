"""The cache's levels, and running out of device memory: evict, halve, then fall back."""

import numpy as np
import pyarrow as pa
import pytest

import flink_gpu as gpu
from flink_gpu.runtime.batches import arrow_from_dense
from flink_gpu.runtime.devices import Device
from flink_gpu.storage.cache import BlockCache, Tier
from flink_gpu.storage.table_rows import StoredRows
from tests.support.sessions import SIMULATED, open_session, persist_to, read_all, stage

X = np.random.default_rng(0).random((1024, 16), np.float32)
ROWS = pa.record_batch({"id": np.arange(len(X)), "v": arrow_from_dense(X)})
SUMS = stage(lambda v: v.sum(axis=1), ["v"], {"sum": "FLOAT"})


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def accelerator(request):
    """Options that give a session a GPU."""
    return SIMULATED if request.param == "simulated" else {}


def stored(folder, level="device"):
    return persist_to(folder, ROWS, level=level)


def run(source, options, stages=(SUMS,), device="auto"):
    with open_session(source, stages, options, device=device) as session:
        out = session.call(ROWS) if isinstance(source, pa.Schema) else read_all(session)
        assert out["id"].to_pylist() == list(range(len(X)))
        np.testing.assert_allclose(out["sum"], X.sum(axis=1), rtol=1e-5)
        return {"retries": 0, "cacheMisses": 0, "bytesToDevice": 0} | session.metrics


@pytest.mark.parametrize(
    ("level", "reads_files", "copies"),
    [("device", False, False), ("host", False, True), ("disk", True, True)],
)
def test_a_second_pass_starts_from_the_tables_level(tmp_path, accelerator, level, reads_files, copies):
    table = stored(tmp_path, level)
    first, second = run(table, accelerator), run(table, accelerator)
    assert (first["cacheMisses"], first["bytesToDevice"]) == (len(table.blocks), X.nbytes)
    assert second["cacheMisses"] == reads_files * len(table.blocks)
    assert second["bytesToDevice"] == copies * X.nbytes


def test_a_table_several_times_the_budgets_is_read_rightly(tmp_path, accelerator):
    table = stored(tmp_path)
    budgets = accelerator | {"gpu.cache.device-limit": "10 kb", "gpu.cache.host-limit": "20 kb"}
    for _ in range(2):
        assert run(table, budgets)["cacheMisses"] >= len(table.blocks) - 2


@pytest.mark.parametrize("level", ["device", "host"])
def test_scans_of_a_table_a_fifth_larger_than_the_cache_mostly_hit(tmp_path, accelerator, level):
    table = persist_to(tmp_path, ROWS, blocks=60, level=level)
    size = X.nbytes if level == "device" else ROWS.nbytes
    budget = accelerator | {f"gpu.cache.{level}-limit": str(int(size / 1.2))}
    for counters in [run(table, budget) for _ in range(4)][1:]:
        missed = (
            counters["bytesToDevice"] / size
            if level == "device"
            else counters["cacheMisses"] / len(table.blocks)
        )
        assert 0 < missed <= 0.25


def test_resident_blocks_reach_a_function_as_one_batch_unless_batches_are_limited(tmp_path, accelerator):
    sizes = stage(lambda v: (v.sum(axis=1), [len(v)] * len(v)), ["v"], {"sum": "FLOAT", "size": "INT"})
    table = stored(tmp_path)
    for limit, most in [({}, len(X)), ({"gpu.batch.max-rows": "128"}, 128), ({"gpu.batch.size": "4 kb"}, 64)]:
        with open_session(table, [sizes], accelerator | limit, device="cuda") as session:
            assert most // 2 < max(read_all(session)["size"].to_pylist()) <= most


def test_a_run_of_blocks_is_cut_before_anything_is_evicted(tmp_path):
    def fussy(v):
        if len(v) > 70_000:
            raise MemoryError
        return v

    rows = pa.record_batch({"v": np.arange(200_000, dtype=np.float32)})
    table = persist_to(tmp_path, rows)
    for uploaded in (rows.nbytes, 0):
        with open_session(table, [stage(fussy, ["v"], {"v": "FLOAT"})], SIMULATED, device="cuda") as session:
            assert read_all(session)["v"].combine_chunks().equals(rows["v"])
            assert (session.metrics["retries"], session.metrics.get("bytesToDevice", 0)) == (2, uploaded)


def test_a_block_with_a_null_does_not_keep_its_neighbours_off_the_device(tmp_path, accelerator):
    values = pa.array(np.arange(800.0), mask=np.arange(800) == 350)
    table = persist_to(tmp_path, pa.record_batch({"v": values}))
    for _ in range(2):
        with open_session(
            table, [stage(lambda v: -v, ["v"], {"w": "DOUBLE"})], accelerator, device="cuda"
        ) as session:
            assert read_all(session)["w"].combine_chunks().equals(pa.compute.negate(values))
    assert 0 < session.metrics["bytesToDevice"] < values.nbytes / 7


@pytest.mark.parametrize("order", [1, -1])
def test_two_shares_that_meet_inside_a_block_are_both_cached_in_one_pass(tmp_path, monkeypatch, order):
    table = StoredRows(stored(tmp_path), BlockCache(device_budget=1 << 30), Device("simulated"))
    load, (slow, fast) = Tier.load, [(0, 500), (500, len(X))][::order]

    def overtaken(*arguments):
        monkeypatch.setattr(Tier, "load", load)
        list(table.slice(*fast).tensors(["v"]))
        return load(*arguments)

    monkeypatch.setattr(Tier, "load", overtaken)
    np.testing.assert_array_equal(
        np.vstack([v for (v,) in table.slice(*slow).tensors(["v"])]), X[slice(*slow)]
    )
    assert table.cached_fraction() == 1


def test_blocks_that_leave_the_device_are_found_on_the_host(tmp_path, accelerator):
    table = stored(tmp_path)
    run(table, accelerator)
    later = run(table, accelerator | {"gpu.cache.device-limit": "10 kb"})
    assert (later["cacheMisses"], later["bytesToDevice"]) == (0, X.nbytes)


def test_writing_into_an_input_leaves_the_cache_intact(tmp_path, accelerator):
    def vandal(v):
        total = v.sum(axis=1)
        v *= 0
        return total

    table = stored(tmp_path)
    for options, device in [(accelerator, "auto"), ({}, "cpu")] * 2:
        run(table, options, [stage(vandal, ["v"], {"sum": "FLOAT"})], device)


def test_eviction_comes_before_halving(tmp_path):
    table = stored(tmp_path)
    run(table, SIMULATED | {"gpu.cache.device-limit": "0"})
    run(table, SIMULATED)
    sizes = stage(lambda v: (v.sum(axis=1), np.full(len(v), len(v))), ["v"], {"sum": "FLOAT", "size": "INT"})
    tight = SIMULATED | {"gpu.memory.limit": "110 kb", "gpu.cache.device-limit": "100 kb"}
    with open_session(ROWS.schema, [sizes], tight, device="auto") as session:
        assert set(session.call(ROWS)["size"].to_pylist()) == {len(X)}
        assert (session.metrics["retries"], session.metrics["device"]) == (1, "simulated:0")


def test_a_batch_that_does_not_fit_is_halved():
    counters = run(ROWS.schema, SIMULATED | {"gpu.memory.limit": "20 kb", "gpu.cache.device-limit": "0"})
    assert (counters["retries"], counters["fallbacks"], counters["device"]) == (2, 0, "simulated:0")


def test_when_one_row_does_not_fit_auto_falls_back_and_cuda_fails():
    tiny = SIMULATED | {"gpu.memory.limit": "8"}
    counters = run(ROWS.schema, tiny)
    assert (counters["fallbacks"], counters["device"]) == (1, "cpu")
    assert "ran out of memory on simulated:0" in counters["deviceReason"]
    with pytest.raises(gpu.OutOfMemoryError, match=r"even for one row. Use device='auto'"):
        run(ROWS.schema, tiny, device="cuda")


@pytest.mark.parametrize("seed", range(1, 6))
def test_seeded_failures_never_change_the_answer(tmp_path, accelerator, seed):
    faults = accelerator | {"gpu.testing.oom-probability": "0.4", "gpu.testing.oom-seed": str(seed)}
    faults["gpu.batch.max-rows"] = "128"
    stages = [
        stage(lambda v: v * 2, ["v"], {"w": "ARRAY<FLOAT>"}),
        stage(lambda w: w.sum(axis=1) / 2, ["w"], {"sum": "FLOAT"}),
    ]
    assert run(stored(tmp_path), faults, stages)["retries"] > 0


def test_a_batch_is_not_retried_after_it_has_produced_rows():
    def half_way(v):
        yield v.sum(axis=1)
        raise MemoryError

    flat = stage(half_way, ["v"], {"sum": "FLOAT"}, shape="flat")
    with pytest.raises(gpu.OutOfMemoryError, match="after it had produced rows"):
        run(ROWS.schema, SIMULATED, [flat])


@pytest.mark.real_card
def test_a_real_limit_is_met_by_halving(device):
    if device == "cpu":
        pytest.skip("the limit is on device memory")
    greedy = stage(
        lambda v: v.repeat(1, 2**13).reshape(len(v), -1, 16)[:, 0].sum(1),
        ["v"],
        {"sum": "FLOAT"},
        library="torch",
    )
    counters = run(ROWS.schema, {"gpu.memory.limit": "200 mb"}, [greedy], "cuda")
    assert counters["retries"] > 0 and counters["device"].startswith("cuda")


@pytest.mark.real_card
def test_a_device_side_assert_costs_only_that_worker(device):
    if device == "cpu":
        pytest.skip("only a GPU has such asserts")
    outside = stage(lambda id, v: v[id + 10**6, 0], ["id", "v"], {"sum": "FLOAT"}, library="torch")
    before = run(ROWS.schema, {}, device="cuda")["workerPid"]
    with pytest.raises(gpu.FunctionError, match="assert"):
        run(ROWS.schema, {}, [outside], "cuda")
    assert run(ROWS.schema, {}, device="cuda")["workerPid"] != before
