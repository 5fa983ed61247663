"""The bodies of the gangs that fit features and train a network."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn

from flink_gpu.compute import bundles
from flink_gpu.compute.fitting.fallback import falling_back
from flink_gpu.compute.fitting.loop import EpochLoop, checked_loss
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.compute.fitting.resuming import changed_settings, check_resumable
from flink_gpu.compute.fitting.settings import CUSTOM_MODEL
from flink_gpu.compute.recommend import network_files, networks
from flink_gpu.compute.recommend.config import TrainingConfig
from flink_gpu.compute.recommend.feature_fitting import fit_features
from flink_gpu.compute.recommend.features import Features
from flink_gpu.compute.recommend.fingerprint import fingerprint
from flink_gpu.compute.recommend.labels import Label
from flink_gpu.compute.recommend.layer import EmbeddingLayer, Shard
from flink_gpu.compute.recommend.lookups import Embedded
from flink_gpu.compute.recommend.network_files import Epoch
from flink_gpu.compute.recommend.parquet_rows import ParquetRows
from flink_gpu.compute.recommend.scoring import Scorer
from flink_gpu.compute.recommend.specs import FeatureSpecs
from flink_gpu.compute.recommend.stepping import Stepper
from flink_gpu.compute.recommend.table_memory import VECTORS
from flink_gpu.compute.training import checkpoints
from flink_gpu.compute.training.context import INPUT, Context
from flink_gpu.distributed.collectives import Group
from flink_gpu.distributed.gang import Gang
from flink_gpu.errors import DataError, UsageError

VALIDATION = "validation"
_LOG_STEPS = 20
_ADVICE = (
    "Lower learning_rate and sparse_learning_rate, and scale any dense feature whose transform is 'none'."
)
# The settings that give weights and optimizer state their shapes.
_FIXED = ("model", "dim", "hidden", "bottom", "cross_layers", "cross_rank", "sparse_optimizer")


@dataclass(frozen=True, kw_only=True)
class Learning:
    """What is to be learned, and from which columns."""

    config: TrainingConfig
    specs: FeatureSpecs
    label: Label
    module: nn.Module | None = None
    in_place: Mapping[str, ParquetRows] = field(default_factory=dict)
    """The inputs that are read from their files."""

    @staticmethod
    def create(
        schema: pa.Schema,
        validation: pa.Schema | None,
        request: TrainingRequest,
        *,
        label: str,
        dense: Sequence[Any],
        categorical: Sequence[Any],
        crosses: Sequence[Any],
        buckets: int,
        positive: Any,
        model: str | nn.Module,
        **settings: Any,
    ) -> Learning:
        """Check the arguments of `gpu.recommend.train`, and prepare the output."""
        module = model if isinstance(model, nn.Module) else None
        if model == CUSTOM_MODEL:
            raise UsageError("For a network of your own, pass its torch module: model=MyNetwork().")
        config = TrainingConfig.create(model=model if module is None else CUSTOM_MODEL, **settings)
        specs = FeatureSpecs.create(schema, dense, categorical, crosses, buckets)
        target = checked_label(schema, specs, label, positive)
        networks.check_specs(config, specs)
        if validation is not None:
            specs.check_columns(validation)
            target.check_column(validation)
        request.check_settings(config.patience, config.checkpoint_every, validates=validation is not None)
        if request.output is not None:
            bundles.RECOMMENDERS.at(request.output).prepare()
        return Learning(config=config, specs=specs, label=target, module=module)


def checked_label(schema: pa.Schema, specs: FeatureSpecs, column: str, positive: Any) -> Label:
    label = Label.create(schema, column, positive)
    if column in specs.kinds:
        raise UsageError(
            f"The label {column!r} is also a feature, which would give it away. Remove it there."
        )
    return label


def fit(
    gang: Gang, in_place: Mapping[str, ParquetRows], specs: FeatureSpecs, label: Label | None
) -> Features | None:
    _open_in_place(gang, in_place)
    features = fit_features(gang.inputs[INPUT], gang.group, specs, label)
    return features if gang.rank == 0 else None


def train(
    gang: Gang, request: TrainingRequest, learning: Learning
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return this rank's part of the model's description and files."""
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
        self._ctx = ctx

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "pieces": self.pieces}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.weights, self.pieces = state["weights"], state["pieces"]

    def load_shards(self, states: Iterable[Mapping[str, Any]]) -> None:
        for rank, state in enumerate(states):
            self.weights = self.weights or state["weights"]
            if rank % self._ctx.world_size == self._ctx.rank:
                self.pieces += state["pieces"]


class _NetworkTrainer:
    def __init__(
        self, ctx: Context, request: TrainingRequest, learning: Learning, inputs: Mapping[str, Any]
    ) -> None:
        self._ctx, self._request, self._learning = ctx, request, learning
        self._validation = inputs.get(VALIDATION)
        saved, rows = self._saved_run(), inputs[INPUT].total_rows
        names = [*learning.specs.kinds, learning.label.column]
        tables = inputs if request.keeps_checkpoints else {}
        self._data = {name: fingerprint(share, names, ctx.group) for name, share in sorted(tables.items())}
        if saved is None:
            self._features = fit_features(inputs[INPUT], ctx.group, learning.specs, learning.label)
        else:
            self._features = Features.from_arrays(*saved["features"])
        self._config = config = learning.config.for_rows(max(rows, 1), validated=self._validation is not None)
        self._check_inputs(rows)
        if saved is not None:
            self._check_resumable(saved)
        self._layer = make_layer(config, self._features, ctx.group, ctx.device)
        self._network = self._make_network()
        self._stepper = Stepper(config, self._network, self._layer, ctx.group)
        self._best = _BestWeights(ctx)
        self._loop = EpochLoop[Epoch](
            epochs=config.epochs or 0,
            patience=config.patience,
            keeps_checkpoints=request.keeps_checkpoints,
            checkpoint_every=1,
            reporter=ctx.reporter,
            group=ctx.group,
        )
        self._loss, self._rows, self._unsummed_rows = 0.0, 0, 0
        if saved is not None:
            self._resume()
        # It keeps the position of each epoch's rows, which a checkpoint within an epoch needs.
        self._passes = ctx.epochs(self._loop.epochs)

    def fit(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        ctx = self._ctx
        if self._loop.is_done:
            # This also clears away what a killed run left of a later checkpoint.
            self._checkpoint()
            ctx.report_idleness()
        self._loop.run(self)
        pieces, weights = self._best.pieces, self._best.weights
        if self._validation is None:
            pieces, weights = self._layer.pieces(state=False, copies=False), self._weights()
        files = network_files.table_files(pieces, list(self._layer.tables), ctx.rank)
        if ctx.rank:
            return {}, files
        description, others = network_files.describe(
            self._config, self._features, weights, self._loop.history
        )
        return description, others | files

    def train_epoch(self, number: int) -> Epoch:
        ctx, metrics = self._ctx, None
        next(self._passes)
        self._pass()
        self._sum_losses()
        for buffer in self._network.buffers():
            ctx.group.broadcast(buffer)
        if self._validation is not None:
            assert self._features.label is not None
            scorer = Scorer(self._features, self._network.eval(), self._layer, ctx.group)
            metrics = scorer.evaluate(self._validation, self._features.label)
        loss, self._loss, self._rows = self._loss / self._rows, 0.0, 0
        return Epoch(number, loss, metrics)

    def store(self, *, is_best: bool, is_checkpoint: bool) -> None:
        if is_best and self._validation is not None:
            pieces = self._layer.pieces(state=False, copies=False)
            self._best.pieces = [piece | {VECTORS: piece[VECTORS].to("cpu", copy=True)} for piece in pieces]
            self._best.weights = self._weights()
        if is_checkpoint:
            self._checkpoint()

    def figures(self, epoch: Epoch) -> tuple[dict[str, float], str]:
        figures = {} if (rate := self._layer.cache_hit_rate) is None else {"cache_hit_rate": rate}
        if (metrics := epoch.validation) is None:
            return figures, ""
        figures |= {"validation_auc": metrics.auc, "validation_loss": metrics.log_loss}
        return figures, f"  validation AUC {metrics.auc:.4f}  log loss {metrics.log_loss:.4f}"

    def _pass(self) -> None:
        ctx, config = self._ctx, self._config
        size = self._stepper.rows
        # Any buffer of more than one row shuffles a stored table.
        batches = iter(ctx.batches(size, shuffle_buffer=2 * config.shuffle, transform=self._features))
        self._network.train()
        batch, steps = next(batches, None), 0
        while batch is not None:
            is_due = config.checkpoint_every is not None and ctx.step % config.checkpoint_every == 0
            # A checkpoint counts every batch that was taken as done.
            looks_ahead = ctx.world_size > 1 and not is_due
            following = next(batches, None) if looks_ahead else None
            self._stepper(batch, following)
            self._unsummed_rows += batch.rows
            if (steps := steps + 1) % _LOG_STEPS == 0 and self._unsummed_rows:
                ctx.log(loss=self._stepper.loss / self._unsummed_rows)
            if is_due:
                self._checkpoint()
            batch = following if looks_ahead else next(batches, None)

    def _sum_losses(self) -> None:
        own = torch.tensor([float(self._stepper.loss), self._unsummed_rows], dtype=torch.float64)
        loss, rows = self._ctx.group.all_reduce(own).tolist()
        checked_loss(loss, len(self._loop.history) + 1, _ADVICE)
        self._loss, self._rows, self._unsummed_rows = self._loss + loss, self._rows + int(rows), 0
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
        label, wanted = self._features.label, self._learning.label
        changes = changed_settings(saved["config"], self._config, set(self._config.names()) - set(_FIXED))
        if self._features.specs != self._learning.specs:
            changes.append("the features differ")
        if label is None or (label.column, label.positive) != (wanted.column, wanted.positive):
            changes.append("the label differs")
        data = saved.get("data", self._data)
        which = "validation rows" if data.get(INPUT) == self._data[INPUT] else "training rows"
        # Other features have another fingerprint too.
        changed_data = None if changes or data == self._data else which
        check_resumable(
            f"the checkpoint in {self._ctx.folder}", changes, changed_data, "leave out resume to start anew"
        )

    def _check_inputs(self, rows: int) -> None:
        """Find now what would otherwise end the run after its first epoch."""
        label = self._features.label
        assert label is not None
        if not rows or (self._validation is not None and not self._validation.total_rows):
            raise DataError(
                f"The {'validation ' * bool(rows)}table has no rows. Check its source and filters."
            )
        for batch in () if self._validation is None else self._validation.arrow([label.column]):
            label(batch)

    def _make_network(self) -> nn.Module:
        ctx, width, module = self._ctx, self._features.dense_width, self._learning.module
        if module is None:
            network = networks.build(self._config, width, self._layer.tables)
            return networks.draw_weights(network, self._config.seed).to(ctx.device)
        network = network_files.copy_of(module).to(ctx.device)
        # A trial finds a wrong shape early, and gives lazy layers theirs.
        packs = self._layer(self._features.no_rows()).packs
        trial = Embedded(list(packs), [each.new_zeros(2, *each.shape[1:]) for each in packs.values()])
        self._layer.forget_lookups()
        with torch.no_grad():
            networks.logits_of(network.eval(), torch.zeros(2, width, device=ctx.device), trial)
        for name, parameter in network.named_parameters():
            if parameter.dtype != torch.float32:
                raise UsageError(f"The module's {name} is {parameter.dtype}. Call .float() on the module.")
            ctx.group.broadcast(parameter.data)
        return network


def make_layer(
    config: TrainingConfig, features: Features, group: Group, device: torch.device
) -> EmbeddingLayer:
    assert config.sparse_learning_rate is not None
    return EmbeddingLayer(
        networks.tables_of(config, features),
        group,
        device,
        optimizer=config.sparse_optimizer,
        learning_rate=config.sparse_learning_rate,
        shard_rows=config.shard_rows,
        device_budget=config.device_budget,
        check_ids=False,
        seed=config.seed,
    )
