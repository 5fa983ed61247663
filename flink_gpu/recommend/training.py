"""`train` and `fit_features`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pyflink.table import Table

from flink_gpu.compute import bundles
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.compute.recommend import trainer
from flink_gpu.compute.recommend.features import Features
from flink_gpu.compute.recommend.learning import Learning, checked_targets
from flink_gpu.compute.recommend.specs import (
    DEFAULT_BUCKETS,
    Bucketed,
    Categorical,
    Cross,
    Dense,
    FeatureSpecs,
    History,
)
from flink_gpu.compute.training.context import INPUT
from flink_gpu.errors import UsageError
from flink_gpu.operators.algorithms import too_small_for_a_gpu
from flink_gpu.operators.flow import bridge_of
from flink_gpu.operators.gang import run_gang
from flink_gpu.operators.progress import LogRecord, ProgressDisplay
from flink_gpu.operators.training_calls import TrainingCall
from flink_gpu.recommend.inputs import columns_of, gang_inputs
from flink_gpu.recommend.model import Model
from flink_gpu.storage.paths import Location


def train(
    table: Table,
    label: str | Sequence[str],
    *,
    dense: Sequence[str | Dense | Bucketed] = (),
    categorical: Sequence[str | Categorical | History] = (),
    crosses: Sequence[Sequence[str] | Cross] = (),
    buckets: int = DEFAULT_BUCKETS,
    positive: Any = None,
    regression: Sequence[str] | bool = (),
    weight: str | None = None,
    model: str | torch.nn.Module | None = None,
    validation: Table | None = None,
    output: Location | None = None,
    resume: bool = False,
    warm_start: Location | None = None,
    workers: int | None = None,
    device: str | None = None,
    restarts: int | None = None,
    progress: bool | None = None,
    on_log: Callable[[LogRecord], None] | None = None,
    **settings: Any,
) -> Model:
    """Learn the probability that a row's label is positive, or a number, now, in one gang.

    Args:
        label: A column of booleans, of 0 and 1, or of any two values if `positive` is one of them. Several
            labels share one network, and each may then be NULL where it is not known.
        positive: The label's value that means yes. For several labels it may be a dict.
        regression: The labels that are numbers to predict.
        weight: A column of numbers that say how much each row counts.
        dense: Columns of numbers or vectors. A bare name is normalised.
        buckets: The ranges that a bare dense column of numbers is also cut into, at its quantiles, or 0.
        categorical: Columns of strings, integers or lists of them, and histories.
        crosses: Combinations of categorical or bucketed features, such as age with job.
        model: "wide_deep" (the default), "deepfm", "dlrm", "dcn_v2", or a torch module whose `forward(dense,
            embedded)` returns a logit for each row.
        validation: Rows that are scored after each epoch. The epoch of the lowest loss is kept. Unset, some
            rows of `table` are held out for that, unless `epochs` is set.
        output: A folder or URI for the model, checkpoints and TensorBoard files. TaskManagers must see it.
        resume: Go on from any checkpoint in `output`, on the same rows and any number of workers.
        warm_start: A model's folder to start from. Its vocabularies grow by the table's new values.
        workers: The number of ranks. Unset, one for each GPU, up to the parallelism.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`. Unset, the option `gpu.device`.
        restarts: How often all ranks start again from their checkpoint after a failure. Unset, Flink's
            restart strategy decides.
        progress: Whether to show progress. Unset, only in a terminal or notebook.
        on_log: Called on the client with the losses and each epoch's figures.
        settings: Fields of `TrainingConfig`, such as `dim`, `epochs` and `seed`.
    """
    bridge_of(table)
    request = TrainingRequest.checked(output, resume, restarts, warm_start)
    call = TrainingCall(request, ProgressDisplay(progress, on_log), workers, device)
    learning = Learning.create(
        columns_of(table),
        request,
        label=label,
        dense=dense,
        categorical=categorical,
        crosses=crosses,
        buckets=buckets,
        positive=positive,
        regression=regression,
        weight=weight,
        model=model,
        **settings,
    )
    return Model(
        run_learning("recommend.train", call, learning, table, validation), learning.module, request.output
    )


def run_learning(
    name: str, call: TrainingCall, learning: Learning, table: Table, validation: Table | None
) -> bundles.Bundle:
    learning.prepare(call.request, None if validation is None else columns_of(validation))
    tables = {INPUT: table} if validation is None else {INPUT: table, trainer.VALIDATION: validation}
    inputs, in_place = gang_inputs(tables, learning.columns)
    body = partial(trainer.train, learning=replace(learning, in_place=in_place))
    stay_on_cpu = None if in_place or learning.module is not None else too_small_for_a_gpu(inputs.values())
    with call.display:
        parts = call.run(name, body, inputs=inputs, t_env=bridge_of(table).t_env, stay_on_cpu=stay_on_cpu)
    if call.request.output is not None:
        return bundles.Bundle.read(call.request.output)
    files = {name: content for _, own in parts for name, content in own.items()}
    return bundles.Bundle(bundles.NETWORK_FORMAT, parts[0][0], files)


def fit_features(
    table: Table,
    *,
    dense: Sequence[str | Dense | Bucketed] = (),
    categorical: Sequence[str | Categorical | History] = (),
    crosses: Sequence[Sequence[str] | Cross] = (),
    buckets: int = DEFAULT_BUCKETS,
    label: str | Sequence[str] | None = None,
    positive: Any = None,
    regression: Sequence[str] | bool = (),
    weight: str | None = None,
    workers: int | None = None,
) -> Features:
    """Learn the features' means, quantiles and vocabularies, now, for a loop of your own in `gpu.train`.

    The arguments are those of `train`. The work is on the CPU.
    """
    t_env = bridge_of(table).t_env
    specs = FeatureSpecs.create(columns_of(table), dense, categorical, crosses, buckets)
    if label is None and (positive is not None or regression or weight):
        raise UsageError("positive, regression and weight go with a label. Pass label too.")
    target = (
        None
        if label is None
        else checked_targets(columns_of(table), specs, label, positive, regression, weight)
    )
    inputs, in_place = gang_inputs({INPUT: table}, [*specs.kinds, *(target.columns if target else ())])
    body = partial(trainer.fit, in_place=in_place, specs=specs, label=target)
    done = run_gang(
        body, name="recommend.fit_features", inputs=inputs, t_env=t_env, workers=workers, device="cpu"
    )
    return done.values[0]
