"""The body of the gang that trains a recommender on a stream."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from flink_gpu.compute import bundles
from flink_gpu.compute.fitting.modules import restore_module
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.compute.fitting.resuming import changed_settings
from flink_gpu.compute.recommend import network_files
from flink_gpu.compute.recommend.config import StreamConfig
from flink_gpu.compute.recommend.keyed_features import KeyedFeatures
from flink_gpu.compute.recommend.layer import EmbeddingLayer
from flink_gpu.compute.recommend.learning import FIXED_SETTINGS, Learning, earlier_model, make_layer
from flink_gpu.compute.recommend.stepping import Stepper
from flink_gpu.compute.recommend.stream_vocabulary import StreamVocabulary
from flink_gpu.compute.recommend.streaming import starting
from flink_gpu.compute.recommend.streaming.publishing import Publisher
from flink_gpu.compute.recommend.streaming.running_scores import RunningScores
from flink_gpu.compute.recommend.streaming.scales import RunningScales
from flink_gpu.compute.recommend.targets import LABEL, ROW_WEIGHT, Targets
from flink_gpu.compute.training.batching import Batch
from flink_gpu.compute.training.context import Context
from flink_gpu.distributed.gang import Gang
from flink_gpu.errors import NumericalError, UsageError

_STEPS_BETWEEN_FIGURES = 200
# The scales settle within the first steps, and then follow a sample of them.
_FIRST_STEPS, _STEPS_BETWEEN_SCALES = 64, 32
_MARKS_OF_TIME = 1000
_ROWS_FOR_ALL_CORES = 2048


def train(gang: Gang, request: TrainingRequest, learning: Learning) -> None:
    seed = learning.config.seed
    with (
        torch.enable_grad(),
        closing(Context(gang, seed=seed, folder=request.output, batches_on_host=True)) as ctx,
    ):
        trainer = _StreamTrainer(ctx, request.on(gang), learning)
        with _sparing_a_core() if trainer.batch_rows < _ROWS_FOR_ALL_CORES else nullcontext():
            trainer.run()


@contextmanager
def _sparing_a_core() -> Iterator[None]:
    """The threads of a small step would mostly wait for the one that the JVM or the feed has displaced."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads - 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _UsedRows:
    """The layer as a checkpoint holds it: without the rows that no id has."""

    def __init__(self, layer: EmbeddingLayer, vocabulary: StreamVocabulary) -> None:
        self._layer, self._vocabulary = layer, vocabulary

    def state_dict(self) -> dict[str, Any]:
        rows = torch.from_numpy(self._vocabulary.used_rows())
        return self._layer.state_with(self._layer.pieces_at(rows, state=True, copies=True))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.load_shards([state])

    def load_shards(self, states: Iterable[Mapping[str, Any]]) -> None:
        self._layer.load_states(states, are_all=False)


class _StreamTrainer:
    def __init__(self, ctx: Context, request: TrainingRequest, learning: Learning) -> None:
        config = learning.config.for_rows(1, validated=False)
        assert isinstance(config, StreamConfig) and request.output is not None
        self._ctx, self._config, self._run_id = ctx, config, request.run_id
        saved = self._saved_run(learning)
        old = earlier_model(request.warm_start) if saved is None else None
        if saved is None and old is None and ctx.rank == 0:
            starting.refuse_to_replace(request.output, request.run_id)
        self._features = features = (
            starting.first_features(learning, old) if saved is None else _features_of(saved)
        )
        targets = features.objective
        assert isinstance(targets, Targets)
        self._layer = layer = make_layer(config, features, ctx.group, ctx.device)
        self._network = learning.first_network(config, features, layer, ctx.group)
        self._vocabulary = StreamVocabulary(features.table_rows, starting.min_counts(learning))
        if old is not None:
            restore_module(self._network, old.weights())
            starting.take_over(old, features, self._vocabulary, layer)
        self._scales = RunningScales(features, targets, are_fitted=old is not None)
        self._scores = RunningScores(targets, ctx.device)
        self._stepper = Stepper(config, self._network, layer, targets, ctx.group)
        self._stepper.observe, self.batch_rows = self._scores.observe, self._stepper.rows
        self._publisher = Publisher(request.output, layer, self._vocabulary, ctx.group)
        run = {
            "config": dataclasses.asdict(config),
            "features": features.to_arrays(),
            "rows": features.table_rows,
        }
        self._progress = ctx.resume(
            network=self._network,
            optimizer=self._stepper.optimizer,
            tables=_UsedRows(layer, self._vocabulary),
            vocabulary=self._vocabulary,
            scales=self._scales,
            scores=self._scores,
            recommender=run,
            marks=[(0.0, 0)],
            seconds=0.0,
        )
        self._progress["recommender"] = run
        self._stepper.optimizer.param_groups[0].update(self._stepper.defaults)
        self._unsummed_rows, self._began = 0, time.monotonic() - self._progress["seconds"]
        self._random = np.random.default_rng([config.seed, ctx.step])

    def run(self) -> None:
        ctx = self._ctx
        ctx.on_checkpoint(self._publish)
        self._publish()
        self._network.train()
        for batch in ctx.batches(self.batch_rows, transform=self._scales.unscaled(), prefetch=8):
            if ctx.step <= _FIRST_STEPS or ctx.step % _STEPS_BETWEEN_SCALES == 0:
                self._scales.learn(batch, ctx.group)
            self._stepper(self._prepared(batch))
            self._unsummed_rows += batch.rows
            if ctx.step % _STEPS_BETWEEN_FIGURES == 0:
                ctx.log(self._figures())

    def _prepared(self, batch: Batch) -> Batch:
        batch.update(KeyedFeatures.with_rows(batch, self._rows_of) | self._scales.apply(batch))
        for name in batch.keys() & {"ids", "dense", LABEL, ROW_WEIGHT}:
            batch[name] = torch.as_tensor(batch[name]).to(self._ctx.device)
        return batch

    def _rows_of(self, keys: np.ndarray) -> np.ndarray:
        """Every rank sees the keys of all, and so gives out the same rows."""
        ctx, start = self._ctx, 0
        every = keys
        if ctx.world_size > 1:
            parts = ctx.group.all_gather(torch.from_numpy(keys.view(np.int64)))
            every, start = torch.cat(parts).numpy().view(np.uint64), sum(map(len, parts[: ctx.rank]))
        rows, new_rows = self._vocabulary.take_in(every, ctx.step)
        if len(new_rows):
            self._layer.renew(torch.from_numpy(new_rows), self._random)
        return rows[start : start + len(keys)]

    def _figures(self) -> dict[str, float]:
        group, targets = self._ctx.group, self._scales.fitted().objective
        assert isinstance(targets, Targets)
        own = torch.tensor([float(self._stepper.loss), self._unsummed_rows], dtype=torch.float64)
        loss, rows = group.all_reduce(own).tolist()
        if not np.isfinite(loss):
            raise NumericalError(
                "The loss is no longer finite, and no version with it was published. Go on from the last "
                "checkpoint with a lower learning_rate and sparse_learning_rate."
            )
        self._stepper.loss.zero_()
        self._unsummed_rows = 0
        return self._scores.gather(self._scores.events + int(rows), group, targets)

    def _publish(self) -> None:
        ctx, figures = self._ctx, self._figures()
        self._expire()
        figures["ids"] = self._vocabulary.size
        for buffer in self._network.buffers():
            ctx.group.broadcast(buffer)
        weights = network_files.host_copies(self._network.state_dict())
        description, files = network_files.describe(self._config, self._scales.fitted(), weights, ())
        stream = {"run": self._run_id, "rows": self._features.table_rows, "figures": figures}
        self._publisher.publish(ctx.step, description | {bundles.STREAM: stream}, files)
        ctx.log(figures)

    def _expire(self) -> None:
        """Marks say which step had been reached after how many seconds of running. Rank 0 keeps the time."""
        marks, lifetime = self._progress["marks"], self._config.lifetime
        now = self._progress["seconds"] = self._ctx.group.all_gather_objects(time.monotonic() - self._began)[
            0
        ]
        if now - marks[-1][0] >= lifetime / _MARKS_OF_TIME:
            marks.append((now, self._ctx.step))
        if past := [step for at, step in marks if at <= now - lifetime]:
            self._vocabulary.expire(past[-1])
            del marks[: len(past) - 1]

    def _saved_run(self, learning: Learning) -> dict[str, Any] | None:
        if (checkpoint := self._ctx.resumable()) is None:
            return None
        if "recommender" not in checkpoint.names(0):
            raise UsageError("The savepoint is that of another kind of job, and holds no recommender.")
        saved, free = (
            checkpoint.read(0, "recommender"),
            set(self._config.names()) - {*FIXED_SETTINGS, "memory_budget"},
        )
        if changes := changed_settings(saved["config"], self._config, free) + learning.differences(
            _features_of(saved)
        ):
            raise UsageError(
                f"Cannot resume with other settings: {', '.join(changes)}. Set them back. For another "
                "memory_budget, start a new job with warm_start=."
            )
        return saved


def _features_of(saved: Mapping[str, Any]) -> KeyedFeatures:
    features = KeyedFeatures.from_arrays(*saved["features"])
    features.table_rows = saved["rows"]
    return features
