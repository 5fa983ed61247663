"""`train_stream`: a recommender that goes on learning, and publishes its versions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from pyflink.table import Table

from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.compute.recommend.config import StreamConfig
from flink_gpu.compute.recommend.learning import Learning, earlier_model
from flink_gpu.compute.recommend.specs import DEFAULT_BUCKETS, Bucketed, Categorical, Cross, Dense, History
from flink_gpu.compute.recommend.streaming import starting, trainer
from flink_gpu.operators.flow import bridge_of
from flink_gpu.operators.progress import LogRecord, ProgressDisplay
from flink_gpu.operators.training_calls import TrainingCall
from flink_gpu.operators.training_jobs import TrainingJob, latest_state
from flink_gpu.recommend.inputs import columns_of
from flink_gpu.storage.paths import Location, locate


def train_stream(
    stream: Table,
    label: str | Sequence[str],
    *,
    output: Location,
    dense: Sequence[str | Dense | Bucketed] = (),
    categorical: Sequence[str | Categorical | History] = (),
    crosses: Sequence[Sequence[str] | Cross] = (),
    positive: Any = None,
    regression: Sequence[str] | bool = (),
    weight: str | None = None,
    model: str | torch.nn.Module | None = None,
    warm_start: Location | None = None,
    savepoint: Location | None = None,
    resume: bool = False,
    workers: int | None = None,
    device: str | None = None,
    restarts: int | None = None,
    progress: bool = False,
    on_log: Callable[[LogRecord], None] | None = None,
    **settings: Any,
) -> TrainingJob:
    """Start a job that learns each row of a stream once. It returns when `output` has its first version.

    The features, the labels and the network are as in `train`.

    Args:
        output: A folder or URI that gets a version of the model at each of Flink's checkpoints.
        warm_start: A model's folder to begin with, from `train` or from a stream. The stream is read anew.
        savepoint: A savepoint or retained checkpoint to go on from, on any number of workers.
        resume: Go on from the newest of those that an earlier job left in `output`, if there is one.
        restarts: How often the job starts again from its checkpoint. Unset, Flink's restart strategy decides.
        on_log: Called on the client with figures such as `events` and `running_auc`.
        settings: Fields of `StreamConfig`, such as `dim`, `batch_size` and `memory_budget`.
    """
    bridge, folder = bridge_of(stream), locate(output, "output")
    request = TrainingRequest.checked(folder, resume, restarts, warm_start)
    call = TrainingCall(request, ProgressDisplay(progress, on_log), workers, device)
    learning = Learning.create(
        columns_of(stream),
        request,
        label=label,
        dense=dense,
        categorical=categorical,
        crosses=crosses,
        buckets=DEFAULT_BUCKETS,
        positive=positive,
        regression=regression,
        weight=weight,
        model=model,
        kind=StreamConfig,
        **settings,
    )
    learning.prepare(request, None)
    old = earlier_model(request.warm_start)
    starting.first_features(learning, old)
    is_restored = (
        savepoint
        or (resume and latest_state(folder))
        or bridge.t_env.get_config().get("execution.state-recovery.path", "")
    )
    if not (old or is_restored or bridge.jobs().isApplication()):
        starting.refuse_to_replace(folder)
    body = partial(trainer.train, learning=learning)
    return TrainingJob(
        "recommend.train_stream",
        call,
        body,
        stream,
        savepoint=savepoint,
        outlives_client=True,
        columns=learning.columns,
    )
