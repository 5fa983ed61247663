import os
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pyflink.java_gateway import get_gateway

import flink_gpu as gpu
from flink_gpu.compute.training.checkpoints import load_checkpoint
from tests.support.processes import measure_family
from tests.training.gangs import global_steps, loss_of, network, samples, sgd, train_alone

pytestmark = pytest.mark.flink

NETWORK_MB = 4
ROW_FLOATS = 1024
# Ten times what the network buffers hold.
MANY_ROWS = 10 * NETWORK_MB * 2**20 // (4 * ROW_FLOATS)


@pytest.fixture(scope="module")
def narrow_env(make_env):
    size = f"{NETWORK_MB} mb"
    network_memory = {"taskmanager.memory.network.min": size, "taskmanager.memory.network.max": size}
    return make_env(config={**network_memory, "gpu.batch.size": "64 kb"})


def generated(t_env, counts, floats=lambda row: ROW_FLOATS):
    """A row of metadata for each count, expanded to that many samples."""

    def generate(starts, counts):
        for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
            for first in range(start, start + count, 64):
                ids = np.arange(first, min(first + 64, start + count))
                vectors = pa.array([np.full(floats(row), row, np.float32) for row in ids])
                yield {"id": ids, "x": vectors, "pid": np.full(len(ids), os.getpid())}

    metadata = gpu.from_arrow(t_env, pa.table({"start": np.cumsum(counts) - counts, "count": counts}))
    outputs = {"id": "BIGINT", "x": "ARRAY<FLOAT>", "pid": "BIGINT"}
    return gpu.flat_map_batches(metadata, generate, inputs=["start", "count"], outputs=outputs)


def bytes_written():
    """What the JVM and each of its workers have sent to any disk so far, by process id."""
    jvm = psutil.Process(get_gateway().jvm.ProcessHandle.current().pid())
    return measure_family(jvm, lambda process: process.io_counters().write_bytes)


def test_generators_use_every_slot_and_no_sample_touches_disk(narrow_env):
    def loop(ctx):
        ids, pids = [], set()
        for batch in ctx.batches(64, shuffle_buffer=256):
            assert batch["x"][:, -1].tolist() == batch["id"].tolist()
            ids += batch["id"].tolist()
            pids.update(batch["pid"].tolist())
        return ids, pids, os.getpid()

    def measured(action):
        before = bytes_written()
        result = action()
        return result, sum(total - before.get(pid, 0) for pid, total in bytes_written().items())

    # A JVM's first job unpacks a jar.
    gpu.train(generated(narrow_env, [1]), loop)
    table = generated(narrow_env, [MANY_ROWS // 8] * 8)
    [(ids, generators, rank), (more_ids, more_generators, _)], written = measured(
        lambda: gpu.train(table, loop)
    )
    assert sorted(ids + more_ids) == list(range(MANY_ROWS))
    assert len(generators | more_generators) == 2 and {rank, *generators} <= set(bytes_written())
    volume = MANY_ROWS * ROW_FLOATS * 4
    assert written < volume / 10
    if measured(lambda: gpu.persist(table))[1] < volume:
        pytest.skip("this file system does not count writes, so the last check proves nothing")


@pytest.mark.auto
def test_skewed_input_far_beyond_the_buffers_loses_no_row(narrow_env):
    # One generator makes all rows. Dealt in turn, one rank's are tiny and never fill a network buffer.
    table = generated(narrow_env, [MANY_ROWS // 2, 0], floats=lambda row: row % 2 * 4 * ROW_FLOATS)

    def loop(ctx):
        ids = []
        for batch in ctx.batches(32, ragged=["x"]):
            assert batch["x"].lengths.tolist() == (batch["id"] % 2 * 4 * ROW_FLOATS).tolist()
            ids += torch.cat(ctx.group.all_gather(batch["id"])).tolist()
        return sorted(ids)

    assert gpu.train(table, loop, workers=2, timeout=60) == [list(range(MANY_ROWS // 2))] * 2


def test_a_rank_that_returns_early_does_not_block_the_other(narrow_env):
    def loop(ctx):
        rows = 0
        for batch in ctx.batches(64):
            rows += batch.rows
            if ctx.rank == 0:
                break
        return rows

    first, second = gpu.train(generated(narrow_env, [MANY_ROWS // 2] * 2), loop, workers=2, timeout=60)
    assert first == 64 and abs(second - MANY_ROWS // 2) <= 64


def test_loops_that_return_early_cancel_an_endless_generator(narrow_env):
    def loop(ctx):
        for _ in ctx.batches(64):
            ctx.group.barrier()
            if ctx.rank == 1 and ctx.step == 5:
                break
        return ctx.step

    assert gpu.train(generated(narrow_env, [10**12] * 2), loop, workers=2, timeout=60) == [5, 5]


def test_two_workers_match_one(t_env, device):
    table = gpu.from_arrow(t_env, samples(203))
    [(steps, expected)] = gpu.train(table, lambda ctx: sgd(ctx, 16), workers=1, device=device)
    results = gpu.train(table, lambda ctx: sgd(ctx, 8), workers=2, device=device)
    assert global_steps(ids for ids, _ in results) == steps
    torch.testing.assert_close([expected, results[0][1], results[1][1]], [train_alone(steps)] * 3)


def test_ranks_with_0_1_and_1000_rows_finish(t_env, tmp_path):
    # Each rank reads one file by itself, and the filter drops the last file's only row.
    for name, table in {"a": samples(1), "b": samples(1000, 1), "c": samples(1, 1001)}.items():
        pq.write_table(table, tmp_path / f"{name}.parquet")
    table = gpu.flat_map_batches(
        gpu.read_parquet(t_env, tmp_path),
        lambda ids, x, y: (ids[ids <= 1000], x[ids <= 1000], y[ids <= 1000]),
        inputs=["id", "x", "y"],
        outputs={"id": "BIGINT", "x": "ARRAY<FLOAT>", "y": "FLOAT"},
    )
    results = gpu.train(table, lambda ctx: sgd(ctx, 50), workers=3)
    steps = global_steps(ids for ids, _ in results)
    assert sorted(row for step in steps for row in step) == list(range(1001))
    torch.testing.assert_close(results[2][1], train_alone(steps))


def test_calling_again_runs_the_pipeline_again_and_logs_arrive_live(t_env, tmp_path):
    def loop(ctx):
        rows = ctx.resume(rows=0)["rows"] + sum(batch.rows for batch in ctx.batches(16))
        ctx.checkpoint(rows=rows)
        ctx.log(rows=rows)
        while not (tmp_path / f"seen-{rows}").exists():
            time.sleep(0.02)
        return rows, ctx.total_rows

    def on_log(record):
        (tmp_path / f"seen-{record.values['rows']:.0f}").touch()

    table = generated(t_env, [30, 20])
    results = [gpu.train(table, loop, workers=1, output=tmp_path, on_log=on_log) for _ in range(2)]
    assert results == [[(50, None)], [(100, None)]]


def test_too_few_slots_gives_both_numbers(make_env):
    t_env = make_env(1, config={"taskmanager.numberOfTaskSlots": 2, "gpu.gang.slot-timeout": "1 s"})
    with pytest.raises(gpu.GangError, match="needs 3 slots at once, but the cluster has 2"):
        gpu.train(gpu.from_arrow(t_env, samples(4)), lambda ctx: None, workers=3)


def test_ranks_and_trials_spread_over_four_gpus_and_listen_on_loopback(make_env, tmp_path):
    def loop(ctx):
        connections = psutil.Process().net_connections()
        return ctx.device_name, {each.laddr.ip for each in connections if each.status == "LISTEN"}

    def trial(ctx):
        (tmp_path / str(ctx.trial["n"])).touch()
        deadline = time.monotonic() + 60
        while len(list(tmp_path.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.02)

    table = gpu.from_arrow(make_env(config={"gpu.testing.simulated-gpus": 4}), samples(4))
    assert sorted(gpu.train(table, loop, workers=4)) == [(f"simulated:{n}", {"127.0.0.1"}) for n in range(4)]
    assert len(set(gpu.to_arrow(gpu.sweep(table, trial, {"n": [0, 1]}))["device"].to_pylist())) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"table": samples(1)}, "A Flink Table is needed"),
        ({"loop": lambda: None}, "called with ctx alone"),
        ({"loop": lambda ctx: (yield)}, "must be a plain function"),
        ({"workers": 0}, "workers must be a whole number"),
        ({"restarts": -1}, "restarts must be a whole number"),
        ({"timeout": 0}, "timeout must be a finite number above 0"),
        ({"output": Path("s3://bucket/run")}, "Pass the URI as a string"),
    ],
)
def test_bad_arguments_are_refused_before_a_job_starts(t_env, arguments, message):
    with pytest.raises(gpu.UsageError, match=message):
        gpu.train(**{"table": gpu.from_arrow(t_env, samples(1)), "loop": lambda ctx: None} | arguments)


@pytest.mark.cluster
def test_ranks_work_together_across_task_managers(cluster_env):
    def loop(ctx):
        ids = [torch.cat(ctx.group.all_gather(batch["id"])) for batch in ctx.batches(8)]
        return sorted(torch.cat(ids).tolist()), psutil.Process().ppid()

    rows = gpu.from_arrow(cluster_env, samples(101))
    ids, supervisors = zip(*gpu.train(rows.where(rows.id >= 0), loop, workers=3), strict=True)
    assert ids == (list(range(101)),) * 3 and len(set(supervisors)) == 2


# The tests from here on cost workers, which the tests above should find warm.
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda: 1 / 0, gpu.FunctionError, r"(?s)^Rank 1 of .*ZeroDivisionError.*1 / 0"),
        (lambda: time.sleep(600), gpu.GangError, r"^Rank 1 on 127.0.0.1 stalled in <lambda>"),
        (lambda: os._exit(1), gpu.GangError, r"(?i)^.*rank 1"),
    ],
    ids=["raises", "stalls", "dies"],
)
def test_the_rank_at_fault_is_named(t_env, fault, error, message):
    def loop(ctx):
        if ctx.rank == 1:
            fault()
        torch.distributed.barrier()

    with pytest.raises(error, match=message):
        gpu.train(gpu.from_arrow(t_env, samples(4)), loop, workers=2, timeout=3)


@pytest.mark.auto
def test_a_dead_rank_is_resumed_and_each_row_counts_once(t_env, tmp_path):
    def loop(ctx):
        model = network()
        steps = ctx.resume(model=model, steps=[])["steps"]
        for _ in ctx.epochs(2):
            for batch in ctx.batches(8, shuffle_buffer=100):
                if (ctx.attempt, ctx.rank, ctx.step) == (0, 1, 11):
                    os._exit(1)
                gradients = torch.autograd.grad(
                    loss_of(model, batch) * batch.weight, list(model.parameters())
                )
                for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                    parameter.data -= 0.1 * ctx.group.all_reduce(gradient) / 2
                steps.append(batch["id"].tolist())
                ctx.log(rows=batch.rows)
                if ctx.step % 4 == 0:
                    ctx.checkpoint(model=model, steps=steps)
        return steps, model

    records = []
    table = gpu.from_arrow(t_env, samples(101))
    results = gpu.train(
        table, loop, workers=2, device="cpu", restarts=1, output=tmp_path, on_log=records.append
    )
    steps = global_steps(ids for ids, _ in results)
    assert Counter(row for step in steps for row in step) == dict.fromkeys(range(101), 2)
    torch.testing.assert_close(results[1][1].state_dict(), train_alone(steps))
    assert [record.step for record in records if record.rank == 1][-6:] == list(range(9, 15))
    assert load_checkpoint(tmp_path)["steps"] == results[0][0][:12]
    assert [path.parent.name for path in sorted(tmp_path.glob("tensorboard/*/events.*"))] == [
        "rank-0",
        "rank-1",
    ]
