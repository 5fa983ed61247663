"""The bodies of the gangs that fit features and train a network."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from flink_gpu.compute import bundles
from flink_gpu.compute.fitting.fallback import falling_back
from flink_gpu.compute.fitting.loop import EpochLoop, checked_loss
from flink_gpu.compute.fitting.modules import restore_module
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.compute.fitting.resuming import changed_settings, check_resumable
from flink_gpu.compute.recommend import network_files
from flink_gpu.compute.recommend.feature_fitting import fit_features
from flink_gpu.compute.recommend.features import Features, Objective
from flink_gpu.compute.recommend.fingerprint import fingerprint
from flink_gpu.compute.recommend.holdout import Holdout
from flink_gpu.compute.recommend.layer import Shard
from flink_gpu.compute.recommend.learning import FIXED_SETTINGS, Learning, earlier_model, make_layer
from flink_gpu.compute.recommend.metrics import describe, figures_of
from flink_gpu.compute.recommend.network_files import Epoch
from flink_gpu.compute.recommend.pairs import Pairs
from flink_gpu.compute.recommend.parquet_rows import ParquetRows
from flink_gpu.compute.recommend.scoring import Scorer
from flink_gpu.compute.recommend.specs import FeatureSpecs
from flink_gpu.compute.recommend.stepping import Stepper
from flink_gpu.compute.recommend.table_memory import VECTORS
from flink_gpu.compute.recommend.targets import Targets
from flink_gpu.compute.training import checkpoints
from flink_gpu.compute.training.context import INPUT, Context
from flink_gpu.distributed.gang import Gang
from flink_gpu.errors import DataError, UsageError

VALIDATION = "validation"
_LOG_STEPS = 20
_ADVICE = (
    "Lower learning_rate and sparse_learning_rate, and scale any dense feature whose transform is 'none'."
)


def fit(
    gang: Gang, in_place: Mapping[str, ParquetRows], specs: FeatureSpecs, label: Objective | None
) -> Features | None:
    _open_in_place(gang, in_place)
    features = fit_features(gang.inputs[INPUT], gang.group, specs, label)
    return features if gang.rank == 0 else None


def train(
    gang: Gang, request: TrainingRequest, learning: Learning
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Store the model in the request's output. Without one, return this rank's part of it."""
    _open_in_place(gang, learning.in_place)
    with (
        falling_back(gang, "the recommender", is_pinned=learning.config.device_budget is not None),
        torch.enable_grad(),
        closing(Context(gang, seed=learning.config.seed, folder=request.output)) as ctx,
    ):
        return _NetworkTrainer(ctx, request.on(gang), learning, gang.inputs).fit()


def _open_in_place(gang: Gang, tables: Mapping[str, ParquetRows]) -> None:
    shares: dict[str, Any] = {name: rows.share(gang.rank, gang.size) for name, rows in tables.items()}
    gang.inputs.update(shares)


class _BestWeights:
    """The weights of the epoch with the lowest validation loss. Each piece of a table is on one rank."""

    def __init__(self, ctx: Context) -> None:
        self.weights: dict[str, Tensor] = {}
        self.pieces: list[Shard] = []
        self.calibration: tuple[tuple[float, float], ...] = ()
        self._ctx = ctx

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "pieces": self.pieces, "calibration": self.calibration}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.weights, self.pieces = state["weights"], state["pieces"]
        self.calibration = state.get("calibration", ())

    def load_shards(self, states: Iterable[Mapping[str, Any]]) -> None:
        for rank, state in enumerate(states):
            self.weights, self.calibration = self.weights or state["weights"], state.get("calibration", ())
            if rank % self._ctx.world_size == self._ctx.rank:
                self.pieces += state["pieces"]


class _NetworkTrainer:
    def __init__(
        self, ctx: Context, request: TrainingRequest, learning: Learning, inputs: Mapping[str, Any]
    ) -> None:
        self._ctx, self._request, self._learning = ctx, request, learning
        self._training, self._validation = inputs[INPUT], inputs.get(VALIDATION)
        saved, rows, names = self._saved_run(), inputs[INPUT].total_rows, learning.columns
        old = earlier_model(request.warm_start) if saved is None else None
        tables = inputs if request.keeps_checkpoints else {}
        self._data = {name: fingerprint(share, names, ctx.group) for name, share in sorted(tables.items())}
        if saved is None:
            self._features = fit_features(
                inputs[INPUT],
                ctx.group,
                learning.specs,
                learning.label,
                None if old is None else old.features,
            )
        else:
            self._features = Features.from_arrays(*saved["features"])
        given = learning.config.filled(
            {} if saved is None else {"holdout": saved["config"].get("holdout", 0.0)}
        )
        self._config = config = given.for_rows(max(rows, 1), validated=self._validation is not None)
        self._check_inputs(rows)
        if saved is not None:
            self._check_resumable(saved)
        self._layer = make_layer(config, self._features, ctx.group, ctx.device)
        self._network = learning.first_network(config, self._features, self._layer, ctx.group)
        if old is not None:
            restore_module(self._network, old.weights())
            self._layer.load_pieces(old.mapped(), are_all=False)
        if saved is not None and isinstance(learning.label, Pairs):
            self._features = self._features.with_label(learning.label.fitted(self._training, ctx.group, True))
        self._holdout = Holdout(self._features, config.holdout) if config.holdout else None
        self._is_judged = self._validation is not None or self._holdout is not None
        self._stepper = Stepper(config, self._network, self._layer, self._features.objective, ctx.group)
        self._best = _BestWeights(ctx)
        self._loop = EpochLoop[Epoch](
            epochs=config.epochs or 0,
            patience=config.patience,
            keeps_checkpoints=request.keeps_checkpoints,
            checkpoint_every=1,
            reporter=ctx.reporter,
            group=ctx.group,
        )
        self._loss = self._rows = 0.0
        self._held_out: tuple[Tensor, dict[str, Tensor]] | None = None
        if saved is not None:
            self._resume()
        # It keeps the position of each epoch's rows, which a checkpoint within an epoch needs.
        self._passes = ctx.epochs(self._loop.epochs)

    def fit(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        ctx, features = self._ctx, self._features
        if self._loop.is_done:
            # This also clears away what a killed run left of a later checkpoint.
            self._checkpoint()
            ctx.report_idleness()
        self._loop.run(self)
        pieces, weights = self._best.pieces, self._best.weights
        if not self._is_judged:
            pieces, weights = self._layer.pieces(state=False, copies=False), self._weights()
        if isinstance(targets := features.objective, Targets):
            features = features.with_label(dataclasses.replace(targets, calibration=self._best.calibration))
        description: dict[str, Any] = {}
        files = network_files.table_files(pieces, list(self._layer.tables), ctx.rank)
        if ctx.rank == 0:
            description, others = network_files.describe(self._config, features, weights, self._loop.history)
            files = itertools.chain(others.items(), files)
        if (output := self._request.output) is None:
            return description, dict(files)
        folder = bundles.RECOMMENDERS.at(output)
        listed = ctx.group.all_gather_objects({name: folder.add(name, content) for name, content in files})
        if ctx.rank == 0:
            with folder.locked():
                folder.commit(description, {name: entry for own in listed for name, entry in own.items()})
        return {}, {}

    def train_epoch(self, number: int) -> Epoch:
        ctx, metrics = self._ctx, None
        next(self._passes)
        self._pass()
        self._sum_losses()
        for buffer in self._network.buffers():
            ctx.group.broadcast(buffer)
        scorer, objective = (
            Scorer(self._features, self._network.eval(), self._layer, ctx.group),
            self._features.objective,
        )
        if self._validation is not None:
            metrics = scorer.evaluate(self._validation, objective)
        elif self._holdout is not None:
            self._held_out = scorer.score_all(
                self._holdout.rows(self._training, self._learning.columns), objective
            )
            metrics = objective.measure(*self._held_out, ctx.group)
        loss, self._loss, self._rows = self._loss / (self._rows or 1), 0.0, 0.0
        return Epoch(number, loss, metrics)

    def store(self, *, is_best: bool, is_checkpoint: bool) -> None:
        if (
            is_best
            and self._held_out is not None
            and isinstance(targets := self._features.objective, Targets)
        ):
            self._best.calibration = targets.calibrated(
                *self._held_out, self._training, self._ctx.group
            ).calibration
        if is_best and self._is_judged:
            pieces = self._layer.pieces(state=False, copies=False)
            self._best.pieces = [piece | {VECTORS: piece[VECTORS].to("cpu", copy=True)} for piece in pieces]
            self._best.weights = self._weights()
        if is_checkpoint:
            self._checkpoint()

    def figures(self, epoch: Epoch) -> tuple[dict[str, float], str]:
        figures = {} if (rate := self._layer.cache_hit_rate) is None else {"cache_hit_rate": rate}
        if (metrics := epoch.validation) is None:
            return figures, ""
        shown = {
            name: value for name, value in figures_of(metrics).items() if name.startswith(("auc", "rmse"))
        }
        figures |= {f"validation_{name}": value for name, value in shown.items()}
        return figures | {
            "validation_loss": -(epoch.merit or [0])[0]
        }, f"  validation {describe(metrics, '  ')}"

    def _pass(self) -> None:
        ctx, config = self._ctx, self._config
        size = self._stepper.rows
        # Any buffer of more than one row shuffles a stored table.
        batches = iter(
            ctx.batches(size, shuffle_buffer=2 * config.shuffle, transform=self._holdout or self._features)
        )
        self._network.train()
        batch, steps = next(batches, None), 0
        while batch is not None:
            is_due = config.checkpoint_every is not None and ctx.step % config.checkpoint_every == 0
            # A checkpoint counts every batch that was taken as done.
            looks_ahead = ctx.world_size > 1 and not is_due
            following = next(batches, None) if looks_ahead else None
            self._stepper(batch, following)
            if (steps := steps + 1) % _LOG_STEPS == 0 and batch.rows:
                ctx.log(loss=self._stepper.loss / self._stepper.weight.clamp_min(1e-30))
            if is_due:
                self._checkpoint()
            batch = following if looks_ahead else next(batches, None)

    def _sum_losses(self) -> None:
        own = torch.stack([self._stepper.loss, self._stepper.weight]).cpu()
        loss, rows = self._ctx.group.all_reduce(own).tolist()
        checked_loss(loss, len(self._loop.history) + 1, _ADVICE)
        self._loss, self._rows = self._loss + loss, self._rows + rows
        self._stepper.weight.zero_()
        self._stepper.loss.zero_()

    def _weights(self) -> dict[str, Tensor]:
        return network_files.host_copies(self._network.state_dict())

    def _objects(self) -> dict[str, Any]:
        optimizer = self._stepper.optimizer
        return {"network": self._network, "optimizer": optimizer, "tables": self._layer, "best": self._best}

    def _checkpoint(self) -> None:
        self._sum_losses()
        run = {
            "id": self._request.run_id,
            "config": dataclasses.asdict(self._config),
            "features": self._features.to_arrays(),
            "data": self._data,
        }
        history = [dataclasses.asdict(epoch) for epoch in self._loop.history]
        progress = {"history": history, "loss": self._loss, "rows": self._rows}
        self._ctx.checkpoint(recommender=run, progress=progress, **self._objects())

    def _saved_run(self) -> dict[str, Any] | None:
        """What the checkpoint to resume says about its run."""
        request = self._request
        may_resume = request.keeps_checkpoints and (request.resume or self._ctx.attempt > 0)
        checkpoint = checkpoints.latest(self._ctx.folder) if may_resume else None
        if checkpoint is None:
            return None
        saved = checkpoint.read(0, "recommender") if "recommender" in checkpoint.names(0) else None
        if request.resume and saved is None:
            raise UsageError(f"{checkpoint.folder} is not a recommender's checkpoint. Choose another output.")
        return saved if saved and request.resumes(saved["id"]) else None

    def _resume(self) -> None:
        progress = self._ctx.resume(**self._objects())["progress"]
        self._loop.history = list(map(Epoch.from_dict, progress["history"]))
        self._loss, self._rows = progress["loss"], progress["rows"]
        # The learning rate and the device are this run's.
        self._stepper.optimizer.param_groups[0].update(self._stepper.defaults)

    def _check_resumable(self, saved: Mapping[str, Any]) -> None:
        free = set(self._config.names()) - {*FIXED_SETTINGS, "holdout"}
        changes = changed_settings({"holdout": 0.0} | saved["config"], self._config, free)
        changes += self._learning.differences(self._features)
        data = saved.get("data", self._data)
        which = "validation rows" if data.get(INPUT) == self._data[INPUT] else "training rows"
        # Other features have another fingerprint too.
        changed_data = None if changes or data == self._data else which
        check_resumable(
            f"the checkpoint in {self._ctx.folder}", changes, changed_data, "leave out resume to start anew"
        )

    def _check_inputs(self, rows: int) -> None:
        """Find now what would otherwise end the run after its first epoch."""
        label = self._features.objective
        if not rows or (self._validation is not None and not self._validation.total_rows):
            raise DataError(
                f"The {'validation ' * bool(rows)}table has no rows. Check its source and filters."
            )
        for batch in (
            () if self._validation is None else self._validation.arrow(list(dict.fromkeys(label.columns)))
        ):
            label(batch)
