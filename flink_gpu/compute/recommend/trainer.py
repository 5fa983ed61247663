"""The bodies of the gangs that fit features and train a network."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn

from flink_gpu.compute import bundles
from flink_gpu.compute.recommend import checks, network_files, networks
from flink_gpu.compute.recommend.config import CUSTOM_MODEL, TrainingConfig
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
from flink_gpu.compute.training.offload import parse_bytes
from flink_gpu.errors import DataError, NumericalError, UsageError
from flink_gpu.storage.paths import AnyPath, Location, locate

VALIDATION = "validation"
_LOG_STEPS = 20
# The settings that give weights and optimizer state their shapes.
_FIXED = ("model", "dim", "hidden", "bottom", "cross_layers", "cross_rank", "sparse_optimizer")


@dataclass(frozen=True, kw_only=True)
class Request:
    config: TrainingConfig
    specs: FeatureSpecs
    label: Label
    module: nn.Module | None = None
    in_place: Mapping[str, ParquetRows] = field(default_factory=dict)
    """The inputs that are read from their files."""
    output: AnyPath | None = None
    resume: bool = False
    may_restart: bool = False
    run: str = ""
    """Tells this run's checkpoints, which a restart resumes, from older ones in `output`."""

    @staticmethod
    def create(
        schema: pa.Schema,
        validation: pa.Schema | None,
        *,
        label: str,
        dense: Sequence[Any],
        categorical: Sequence[Any],
        crosses: Sequence[Any],
        buckets: int,
        positive: Any,
        model: str | nn.Module,
        output: Location | None,
        resume: bool,
        restarts: int,
        run: str,
        **settings: Any,
    ) -> Request:
        """Check the arguments of `gpu.recommend.train`, and prepare the output."""
        module = model if isinstance(model, nn.Module) else None
        if model == CUSTOM_MODEL:
            raise UsageError("For a network of your own, pass its torch module: model=MyNetwork().")
        config = TrainingConfig.create(model=model if module is None else CUSTOM_MODEL, **settings)
        specs = FeatureSpecs.create(schema, dense, categorical, crosses, buckets)
        target = checked_label(schema, specs, label, positive)
        networks.check_specs(config, specs)
        restarts = checks.whole(restarts, "restarts", 0)
        if validation is not None:
            specs.check_columns(validation)
            target.check_column(validation)
        elif config.patience is not None:
            raise UsageError("patience watches the validation loss. Pass validation too.")
        if output is None and (resume or (config.checkpoint_every and not restarts)):
            raise UsageError(f"{'resume' if resume else 'checkpoint_every'} needs a folder. Pass output too.")
        if config.device_budget is not None:
            parse_bytes(config.device_budget)
        folder = None if output is None else locate(output, "output")
        if folder is not None:
            bundles.prepare(folder)
        return Request(
            config=config,
            specs=specs,
            label=target,
            module=module,
            output=folder,
            resume=bool(resume),
            may_restart=restarts > 0,
            run=run,
        )


def checked_label(schema: pa.Schema, specs: FeatureSpecs, column: str, positive: Any) -> Label:
    label = Label.create(schema, column, positive)
    if column in specs.kinds:
        raise UsageError(
            f"The label {column!r} is also a feature, which would give it away. Remove it there."
        )
    return label


def fit(gang: Any, in_place: Mapping[str, ParquetRows], specs: FeatureSpecs, label: Label | None) -> Any:
    _open_in_place(gang, in_place)
    features = fit_features(gang.inputs[INPUT], gang.group, specs, label)
    return features if gang.rank == 0 else None


def train(gang: Any, request: Request) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return this rank's part of the model's description and files."""
    _open_in_place(gang, request.in_place)
    with torch.enable_grad(), closing(Context(gang, seed=request.config.seed, folder=request.output)) as ctx:
        return _Run(ctx, request, gang.inputs).finish()


def _open_in_place(gang: Any, tables: Mapping[str, ParquetRows]) -> None:
    gang.inputs.update({name: rows.share(gang.rank, gang.size) for name, rows in tables.items()})


class _Best:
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


class _Run:
    def __init__(self, ctx: Context, request: Request, inputs: Mapping[str, Any]) -> None:
        self._ctx, self._request, self._validation = ctx, request, inputs.get(VALIDATION)
        self._checkpoints = request.output is not None or request.may_restart
        saved = self._saved_run()
        names = [*request.specs.kinds, request.label.column]
        tables = inputs if self._checkpoints else {}
        self._data = {name: fingerprint(share, names, ctx.group) for name, share in sorted(tables.items())}
        if saved is None:
            features = fit_features(inputs[INPUT], ctx.group, request.specs, request.label)
        else:
            features = Features.from_arrays(*saved["features"])
        self._config = config = request.config.for_rows(
            max(inputs[INPUT].total_rows, 1), validated=self._validation is not None
        )
        self._features = features
        self._check_inputs(inputs[INPUT].total_rows)
        if saved is not None:
            self._check_resumable(TrainingConfig(**saved["config"]))
            self._check_same_rows(saved.get("data", self._data))
        self._layer = make_layer(config, features, ctx.group, ctx.device)
        self._network = self._make_network()
        self._stepper = Stepper(config, self._network, self._layer, ctx.group)
        self._best = _Best(ctx)
        self._history: list[Epoch] = []
        self._loss, self._rows = 0.0, 0
        self._unsummed_rows = 0
        if saved is not None:
            self._resume()

    def finish(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        ctx, epochs_before = self._ctx, len(self._history)
        assert self._config.epochs is not None
        for epoch in () if self._has_stalled() else ctx.epochs(self._config.epochs):
            self._pass()
            self._end_epoch(epoch + 1)
            self._checkpoint()
            if self._has_stalled():
                break
        if len(self._history) == epochs_before:
            # This also clears away what a killed run left of a later checkpoint.
            self._checkpoint()
            ctx.report_idleness()
        pieces, weights = self._best.pieces, self._best.weights
        if self._validation is None or not self._validated():
            pieces, weights = self._layer.pieces(state=False, copies=False), self._weights()
        files = network_files.table_files(pieces, list(self._layer.tables), ctx.rank)
        if ctx.rank:
            return {}, files
        description, others = network_files.describe(self._config, self._features, weights, self._history)
        return description, others | files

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
        if not math.isfinite(loss):
            raise NumericalError(
                f"The loss is not finite by step {self._ctx.step:,}. Lower learning_rate and "
                "sparse_learning_rate, and scale any dense feature whose transform is 'none'."
            )
        self._loss, self._rows, self._unsummed_rows = self._loss + loss, self._rows + int(rows), 0
        self._stepper.loss.zero_()

    def _end_epoch(self, number: int) -> None:
        ctx, metrics = self._ctx, None
        self._sum_losses()
        for buffer in self._network.buffers():
            ctx.group.broadcast(buffer)
        logged = {"epoch": number, "epoch_loss": self._loss / self._rows}
        if self._validation is not None:
            assert self._features.label is not None
            scorer = Scorer(self._features, self._network.eval(), self._layer, ctx.group)
            metrics = scorer.evaluate(self._validation, self._features.label)
            logged |= {"validation_auc": metrics.auc, "validation_loss": metrics.log_loss}
            if metrics.log_loss < min(self._validated(), default=math.inf):
                pieces = self._layer.pieces(state=False, copies=False)
                self._best.pieces = [
                    piece | {VECTORS: piece[VECTORS].to("cpu", copy=True)} for piece in pieces
                ]
                self._best.weights = self._weights()
        if (hit_rate := self._layer.cache_hit_rate) is not None:
            logged["cache_hit_rate"] = hit_rate
        ctx.log(logged)
        self._history.append(Epoch(number, logged["epoch_loss"], metrics))
        self._loss, self._rows = 0.0, 0

    def _validated(self) -> list[float]:
        return [epoch.validation.log_loss for epoch in self._history if epoch.validation is not None]

    def _has_stalled(self) -> bool:
        losses, patience = self._validated(), self._config.patience
        return bool(patience and losses and len(losses) - 1 - losses.index(min(losses)) >= patience)

    def _weights(self) -> dict[str, Tensor]:
        return network_files.host_copies(self._network.state_dict())

    def _objects(self) -> dict[str, Any]:
        optimizer = self._stepper.optimizer
        return {"network": self._network, "optimizer": optimizer, "tables": self._layer, "best": self._best}

    def _checkpoint(self) -> None:
        if not self._checkpoints:
            return
        self._sum_losses()
        run = {
            "id": self._request.run,
            "config": dataclasses.asdict(self._config),
            "features": self._features.to_arrays(),
            "data": self._data,
        }
        history = [dataclasses.asdict(epoch) for epoch in self._history]
        progress = {"history": history, "loss": self._loss, "rows": self._rows}
        self._ctx.checkpoint(recommender=run, progress=progress, **self._objects())

    def _saved_run(self) -> dict[str, Any] | None:
        """What the checkpoint to resume says about its run."""
        request = self._request
        may_resume = self._checkpoints and (request.resume or self._ctx.attempt > 0)
        checkpoint = checkpoints.latest(self._ctx.folder) if may_resume else None
        if checkpoint is None:
            return None
        saved = checkpoint.read(0, "recommender") if "recommender" in checkpoint.names(0) else None
        if request.resume and saved is None:
            raise UsageError(f"{checkpoint.folder} is not a recommender's checkpoint. Choose another output.")
        return saved if saved and (request.resume or saved["id"] == request.run) else None

    def _resume(self) -> None:
        progress = self._ctx.resume(**self._objects())["progress"]
        self._history = list(map(Epoch.from_dict, progress["history"]))
        self._loss, self._rows = progress["loss"], progress["rows"]
        # The learning rate and the device are this run's.
        self._stepper.optimizer.param_groups[0].update(self._stepper.defaults)

    def _check_resumable(self, saved: TrainingConfig) -> None:
        label, wanted = self._features.label, self._request.label
        changed = [name for name in _FIXED if getattr(saved, name) != getattr(self._config, name)]
        if self._features.specs != self._request.specs:
            changed.append("features")
        if label is None or (label.column, label.positive) != (wanted.column, wanted.positive):
            changed.append("label")
        if changed:
            raise UsageError(
                f"The checkpoint in {self._ctx.folder} was made with another value of: {', '.join(changed)}. "
                "Pass the same as then, or leave out resume to start anew."
            )

    def _check_same_rows(self, saved: Mapping[str, str]) -> None:
        if saved != self._data:
            which = "validation" if saved.get(INPUT) == self._data[INPUT] else "training"
            raise DataError(
                f"The {which} rows have changed since the checkpoint in {self._ctx.folder} was written. "
                "Resume on the same rows, or leave out resume to start anew."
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
        ctx, width, module = self._ctx, self._features.dense_width, self._request.module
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
    config: TrainingConfig, features: Features, group: Any, device: torch.device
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
