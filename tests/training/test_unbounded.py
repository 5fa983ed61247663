"""A user's loop on a stream, whose state is part of Flink's checkpoints."""

import itertools
import os
import signal
import time

import numpy as np
import pyarrow as pa
import pytest
import torch

import flink_gpu as gpu
from tests.support.event_folders import EventFolder, streaming, until

IDS = 6000


@pytest.fixture
def events(tmp_path):
    return EventFolder(tmp_path / "events", "id BIGINT")


def ids(start, stop):
    return pa.table({"id": np.arange(start, stop)})


def counting(folder, pause=0.0):
    """A loop whose model is how often it has learned each id. Each checkpoint leaves that in `folder`."""

    def loop(ctx):
        state = ctx.resume(counts=torch.zeros(IDS, dtype=torch.int64), steps=0)
        (folder / f"pid-{ctx.rank}").write_text(str(os.getpid()))

        def show():
            if ctx.rank == 0:
                np.save(folder / "next.npy", state["counts"].numpy())
                (folder / "next.npy").rename(folder / "counts.npy")

        ctx.on_checkpoint(show)
        for batch in ctx.batches(16, shuffle_buffer=50):
            state["counts"] += ctx.group.all_reduce(torch.bincount(batch["id"].cpu(), minlength=IDS))
            state["steps"] += 1
            ctx.log(learned=state["counts"].sum(), attempt=ctx.attempt, missed=ctx.step - state["steps"])
            time.sleep(pause)

    return loop


def counts_in(folder):
    return np.load(folder / "counts.npy") if (folder / "counts.npy").exists() else np.zeros(IDS)


def test_each_row_is_learned_once_through_a_killed_worker_and_a_change_of_size(events, tmp_path):
    loop, output = counting(tmp_path, pause=0.01), tmp_path / "run"
    with gpu.start_training(events.table(streaming()), loop, workers=2, output=output) as job:
        events.add(ids(0, 1001))
        until(lambda: counts_in(tmp_path).sum() == 1001, job)
        events.add(ids(1001, 5000))
        until(lambda: job.figures["learned"] > 1500 if job.figures else False, job)
        os.kill(int((tmp_path / "pid-1").read_text()), signal.SIGKILL)
        until(lambda: counts_in(tmp_path).sum() >= 5000 and job.figures["attempt"], job)
        savepoint = job.stop()
    assert str(output / "savepoints") in savepoint and job.wait() == [None, None]
    for workers, start, origin in [(3, 5000, {"savepoint": savepoint}), (1, 5500, {})]:
        events.add(ids(start, start + 500))
        with gpu.start_training(
            events.table(streaming()), loop, workers=workers, output=output, **origin
        ) as job:
            until(lambda: counts_in(tmp_path).sum() >= start + 500 and job.figures, job)  # noqa: B023
            job.stop()
    assert counts_in(tmp_path).tolist() == [1] * IDS and job.figures["missed"] == 0


def test_train_returns_when_the_loops_do_and_reads_its_other_tables(events):
    def loop(ctx):
        seen = [row for batch in itertools.islice(ctx.batches(10), 5) for row in batch["id"].tolist()]
        return len(seen), sum(batch["id"].sum().item() for batch in ctx.batches(3, table="valid"))

    t_env = streaming()
    events.add(ids(0, 500))
    results = gpu.train(
        events.table(t_env), loop, tables={"valid": gpu.from_arrow(t_env, ids(0, 10))}, workers=2
    )
    assert np.sum(results, axis=0).tolist() == [100, 45]


@pytest.mark.parametrize(
    ("loop", "error", "message"),
    [
        (lambda ctx: [1 / 0 for _ in ctx.batches(4)], gpu.FunctionError, "ZeroDivisionError"),
        (lambda ctx: list(ctx.batches(4, drop_last=True)), gpu.UsageError, "Leave out drop_last"),
    ],
)
def test_a_fault_of_the_loop_ends_the_job_instead_of_restarting_it(events, loop, error, message):
    events.add(ids(0, 50))
    with pytest.raises(error, match=message):
        gpu.train(events.table(streaming()), loop)


def test_a_loop_that_keeps_no_state_cannot_go_on_after_its_rows(events, tmp_path):
    def loop(ctx):
        for _ in ctx.batches(4):
            pass

    with gpu.start_training(events.table(streaming()), loop) as job:
        with pytest.raises(TimeoutError):
            job.wait(0.1)
        savepoint = job.stop(tmp_path / "saved here")
    with pytest.raises(gpu.UsageError, match=r"Pass them to ctx\.resume"):
        gpu.start_training(events.table(streaming()), loop, savepoint=savepoint).wait()
