"""A loop's further tables, and its one rank in the client's process."""

import os

import pytest
import torch

import flink_gpu as gpu
from tests.training.gangs import samples, sgd, train_alone


def test_a_loop_validates_within_a_pass_and_keeps_its_place(t_env, device):
    def loop(ctx):
        seen, checks, valid = [], [], ctx.batches(4, table="valid")
        for batch in ctx.batches(10):
            seen += batch["id"].tolist()
            checks.append([row for part in valid for row in part["id"].tolist()])
        return seen, checks, ctx.step, len(valid)

    table, valid = gpu.from_arrow(t_env, samples(60)), gpu.from_arrow(t_env, samples(30, 100))
    workers = 2 if device == "cpu" else 1
    results = gpu.train(
        table, loop, tables={"valid": valid.filter(valid.id < 111)}, workers=workers, device=device
    )
    assert sorted(row for seen, *_ in results for row in seen) == list(range(60))
    assert results[0][2:] == (6 // workers, -(-3 // workers))
    for parts in zip(*(checks for _, checks, *_ in results), strict=True):
        assert sorted(row for part in parts for row in part) == list(range(100, 111))
    with pytest.raises(gpu.UsageError, match="has no table 'valid'"):
        gpu.train(table, loop, workers=1)


@pytest.mark.parametrize("is_persisted", [True, False])
def test_a_rank_in_this_process_trains_as_a_worker_does(t_env, is_persisted, tmp_path):
    table, records, inside = gpu.from_arrow(t_env, samples(50)), [], []

    def loop(ctx):
        inside.append(os.getpid())
        ctx.log(rows=sum(batch.rows for batch in ctx.batches(7, table="all")))
        ctx.checkpoint(model={"a": 1})
        return sgd(ctx, 8)

    rows = table if is_persisted else table.filter(table.id >= 0)
    [(steps, weights)] = gpu.train(
        rows,
        loop,
        tables={"all": table},
        in_process=True,
        device="cpu",
        on_log=records.append,
        output=tmp_path,
    )
    torch.testing.assert_close(weights, train_alone(steps))
    assert inside == [os.getpid()] and records[0].values == {"rows": 50} and sum(map(len, steps)) == 50
    assert gpu.load_checkpoint(tmp_path) == {"model": {"a": 1}} and not torch.distributed.is_initialized()


def test_an_error_in_this_process_is_the_loops_own(t_env):
    table = gpu.from_arrow(t_env, samples(5))
    with pytest.raises(ZeroDivisionError):
        gpu.train(table, lambda ctx: 1 / 0, in_process=True)
    with pytest.raises(gpu.UsageError, match="runs one rank once"):
        gpu.train(table, lambda ctx: 0, in_process=True, workers=2)
