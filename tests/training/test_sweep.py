import os

import numpy as np
import pytest
import torch

import flink_gpu as gpu
from flink_gpu.compute.training.checkpoints import load_checkpoint
from flink_gpu.operators.sweeping import _column
from tests.training.gangs import samples

pytestmark = pytest.mark.flink


def test_failed_and_crashed_trials_do_not_end_the_rest(t_env, tmp_path):
    def loop(ctx, trial):
        if trial["scale"] is None:
            os._exit(1)
        total = sum(batch["id"].sum() for batch in ctx.batches(8)) * (1 / trial["scale"])
        ctx.checkpoint(total=total)
        ctx.log(total=total)
        return {"total": total, "scale": "shadowed"}

    records = []
    table = gpu.from_arrow(t_env, samples(20))
    results = gpu.sweep(table, loop, {"scale": [0, None, 1, 2]}, output=tmp_path, on_log=records.append)
    columns = gpu.to_arrow(results).to_pydict()
    assert list(columns) == [
        "trial",
        "scale",
        "total",
        "result_scale",
        "status",
        "device",
        "seconds",
        "failure",
    ]
    assert columns["status"] == ["failed", "failed", "finished", "finished"]
    assert columns["total"] == [None, None, 190, 95]
    assert "ZeroDivisionError" in columns["failure"][0] and "rank 0" in columns["failure"][1].lower()
    assert sorted((record.trial, record.values["total"]) for record in records) == [(2, 190), (3, 95)]
    assert load_checkpoint(tmp_path / "trial-3-scale=2")["total"] == 95


def test_each_trial_may_have_a_pipeline_and_several_workers(t_env):
    base = gpu.from_arrow(t_env, samples(20))

    def represent(trial):
        return gpu.map_batches(
            base, {"square": np.square}[trial["form"]], inputs=["id"], outputs={"id": "BIGINT"}
        )

    def loop(ctx):
        return ctx.group.all_reduce(sum(batch["id"].sum() for batch in ctx.batches(8))), ctx.world_size

    results = gpu.sweep(
        represent, lambda ctx: list(map(int, loop(ctx))), {"form": ["cube", "square"]}, workers_per_trial=2
    )
    columns = gpu.to_arrow(results).to_pydict()
    assert columns["result"] == [None, [sum(n * n for n in range(20)), 2]]
    assert columns["failure"] == ["KeyError: 'cube'", None]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 0.5, None], [1.0, 0.5, None]),
        ([torch.tensor([1, 2]), np.array([3])], [[1, 2], [3]]),
        ([torch.optim.SGD, "adam", 3], ["SGD", "adam", "3"]),
        ([2**70], [str(2**70)]),
        ([None], [None]),
    ],
)
def test_any_value_fits_the_table_of_results(values, expected):
    assert _column(values).to_pylist() == expected


@pytest.mark.parametrize(
    ("trials", "message"),
    [
        ([], "non-empty list of dicts"),
        ([0.1], "non-empty list of dicts"),
        ({"lr": 0.1}, r"list of values for 'lr', such as \[0.1\]"),
        ([{"status": 1}], "cannot be called 'status'"),
    ],
)
def test_bad_trials_are_refused_before_a_job_starts(t_env, trials, message):
    with pytest.raises(gpu.UsageError, match=message):
        gpu.sweep(gpu.from_arrow(t_env, samples(1)), lambda ctx: None, trials)
