"""What a recommender is asked to learn, checked before any job starts, and the model that it begins with."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import torch
from torch import nn

from flink_gpu.checks import require_columns
from flink_gpu.compute import bundles
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.compute.fitting.resuming import changed_settings
from flink_gpu.compute.fitting.settings import CUSTOM_MODEL
from flink_gpu.compute.recommend import network_files, networks
from flink_gpu.compute.recommend.config import TowerConfig, TrainingConfig
from flink_gpu.compute.recommend.features import Features, Objective
from flink_gpu.compute.recommend.layer import EmbeddingLayer
from flink_gpu.compute.recommend.lookups import Embedded
from flink_gpu.compute.recommend.network_files import Recommender
from flink_gpu.compute.recommend.pairs import Pairs
from flink_gpu.compute.recommend.parquet_rows import ParquetRows
from flink_gpu.compute.recommend.specs import (
    DEFAULT_BUCKETS,
    Bucketed,
    Categorical,
    Dense,
    FeatureSpecs,
    History,
    kind_of,
)
from flink_gpu.compute.recommend.targets import Targets
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import UsageError
from flink_gpu.storage.paths import AnyPath

# The settings that give the weights their shapes.
_SHAPES = ("model", "dim", "hidden", "bottom", "cross_layers", "cross_rank")
FIXED_SETTINGS = (*_SHAPES, "sparse_optimizer")
"""Those that a resumed run cannot change."""


@dataclass(frozen=True, kw_only=True)
class Learning:
    """What is to be learned, and from which columns."""

    config: TrainingConfig
    specs: FeatureSpecs
    label: Objective
    module: nn.Module | None = None
    in_place: Mapping[str, ParquetRows] = field(default_factory=dict)
    """The inputs that are read from their files."""

    @staticmethod
    def create(
        schema: pa.Schema,
        request: TrainingRequest,
        *,
        label: Any,
        dense: Sequence[Any],
        categorical: Sequence[Any],
        crosses: Sequence[Any],
        buckets: int,
        positive: Any,
        regression: Any,
        weight: str | None,
        model: str | nn.Module | None,
        kind: type[TrainingConfig] = TrainingConfig,
        **settings: Any,
    ) -> Learning:
        """From the arguments of `gpu.recommend.train`. What they leave open is as in the `warm_start`."""
        module = model if isinstance(model, nn.Module) else None
        if model == CUSTOM_MODEL:
            raise UsageError("For a network of your own, pass its torch module: model=MyNetwork().")
        old = earlier_model(request.warm_start)
        config = _config(kind, settings | {"model": model if module is None else CUSTOM_MODEL}, old)
        if old is not None and old.stream and kind is TrainingConfig:
            raise UsageError(
                f"{request.warm_start} was learned from a stream, and keeps no vocabulary to start from."
            )
        if old is not None and not (dense or categorical or crosses):
            (specs := old.features.specs).check_columns(schema)
        else:
            specs = FeatureSpecs.create(schema, dense, categorical, crosses, buckets)
        if old is not None and isinstance(earlier := old.features.objective, Targets):
            positives = {name: value for name, value in earlier.asked[0] if value is not None}
            if (
                positive is None
                and not regression
                and earlier.names == ([label] if isinstance(label, str) else label)
            ):
                positive, regression = (
                    positives or None,
                    [name for name in earlier.names if name not in positives],
                )
        targets = checked_targets(schema, specs, label, positive, regression, weight)
        return Learning(config=config, specs=specs, label=targets, module=module)._matching(old, request)

    @staticmethod
    def of_pairs(
        schema: pa.Schema, request: TrainingRequest, user: Any, item: Any, **settings: Any
    ) -> Learning:
        """From the arguments of `gpu.recommend.two_tower`."""
        old = earlier_model(request.warm_start)
        config = _config(TowerConfig, settings, old)
        assert isinstance(config, TowerConfig)
        sides = [_side(schema, "user", user), _side(schema, "item", item)]
        users, items = (tuple(dict.fromkeys(filter(None, _columns_of(side)))) for side in sides)
        if shared := [column for column in users if column in items]:
            raise UsageError(f"Column {shared[0]!r} is in both user and item, but each tower needs its own.")
        numbers = [spec for side in sides for spec in side if isinstance(spec, str | Dense | Bucketed)]
        others = [spec for side in sides for spec in side if spec not in numbers]
        specs = FeatureSpecs.create(schema, numbers, others, (), DEFAULT_BUCKETS)
        pairs = Pairs(users, items, config.dim, config.temperature)
        return Learning(config=config, specs=specs, label=pairs)._matching(old, request)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.specs.kinds, *self.label.columns]))

    def prepare(self, request: TrainingRequest, validation: pa.Schema | None) -> None:
        """Make the last checks, and the output folder."""
        config = self.config
        if validation is not None:
            self.specs.check_columns(validation)
            self.label.check_columns(validation)
            if config.holdout:
                raise UsageError("holdout stands in for a validation table. Leave out one of the two.")
        validates = validation is not None or config.holdout != 0
        request.check_settings(config.patience, config.checkpoint_every, validates=validates)
        if request.output is not None:
            bundles.RECOMMENDERS.at(request.output).prepare()

    def differences(self, features: Features) -> list[str]:
        """How a stored model's features and labels differ from these, in words."""
        same = {
            "the features differ": features.specs == self.specs,
            "the label differs": features.objective.asked == self.label.asked,
        }
        return [words for words, is_same in same.items() if not is_same]

    def first_network(
        self, config: TrainingConfig, features: Features, layer: EmbeddingLayer, group: Group
    ) -> nn.Module:
        if self.module is None:
            return networks.draw_weights(networks.build(config, features), config.seed).to(layer.device)
        network = networks.around(network_files.copy_of(self.module), config, features).to(layer.device)
        # A trial finds a wrong shape early, and gives lazy layers theirs.
        packs = layer(features.no_rows()).packs
        trial = Embedded(list(packs), [each.new_zeros(2, *each.shape[1:]) for each in packs.values()])
        layer.forget_lookups()
        with torch.no_grad():
            dense = torch.zeros(2, features.dense_width, device=layer.device)
            networks.outputs_of(network.eval(), dense, trial, features.objective.width)
        for name, parameter in network.named_parameters():
            if parameter.dtype != torch.float32:
                raise UsageError(f"The module's {name} is {parameter.dtype}. Call .float() on the module.")
            group.broadcast(parameter.data)
        return network

    def _matching(self, old: Recommender | None, request: TrainingRequest) -> Learning:
        networks.check_specs(self.config, self.specs)
        if old is None:
            return self
        changes = changed_settings(
            dataclasses.asdict(old.config), self.config, set(self.config.names()) - set(_SHAPES)
        )
        features = old.features
        if isinstance(features.label, Targets) and isinstance(self.label, Targets):
            features = features.with_label(dataclasses.replace(features.label, weight=self.label.weight))
        if changes := changes + self.differences(features):
            raise UsageError(
                f"The model in {request.warm_start} cannot start this one: {', '.join(changes)}. "
                "Leave those out to take its own."
            )
        if self.config.model == CUSTOM_MODEL and self.module is None:
            raise UsageError(
                f"The model in {request.warm_start} has a torch module of yours. Pass it as model=."
            )
        return self


def checked_targets(
    schema: pa.Schema,
    specs: FeatureSpecs,
    label: Any,
    positive: Any,
    regression: Any = (),
    weight: str | None = None,
) -> Targets:
    targets = Targets.create(schema, label, positive, regression, weight)
    if leaks := [name for name in targets.names if name in specs.kinds]:
        raise UsageError(
            f"The label {leaks[0]!r} is also a feature, which would give it away. Remove it there."
        )
    return targets


def earlier_model(folder: AnyPath | None) -> Recommender | None:
    """The model of a `warm_start`. Its tables stay in the folder."""
    if folder is None:
        return None
    if (bundle := bundles.Bundle.read(folder, in_memory=False)).format != bundles.NETWORK_FORMAT:
        raise UsageError(f"{folder} holds an ALS model, which cannot start a network.")
    return Recommender(bundle)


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


def _config(
    kind: type[TrainingConfig], settings: Mapping[str, Any], old: Recommender | None
) -> TrainingConfig:
    given = {name: value for name, value in settings.items() if value is not None}
    if old is not None and isinstance(old.config, TowerConfig) != (kind is TowerConfig):
        raise UsageError(f"warm_start holds a {old.config.model} model, which cannot start this kind.")
    names = () if old is None else ("model", "dim") if old.config.model == CUSTOM_MODEL else _SHAPES
    return kind.create(**{name: getattr(old and old.config, name) for name in names} | given)


def _side(schema: pa.Schema, argument: str, given: Any) -> list[Any]:
    """A tower's features. The name of a column of floats stays a name, and any other is categorical."""
    specs = list(given) if isinstance(given, list | tuple) else [given]
    for at, spec in enumerate(specs):
        if isinstance(spec, str):
            require_columns(schema.names, [spec], advice=f"It is named in {argument}.")
            specs[at] = (
                spec
                if kind_of(schema.field(spec).type).endswith("floats")
                else Categorical(spec, min_count=1)
            )
        elif not isinstance(spec, Dense | Bucketed | Categorical | History):
            raise UsageError(
                f"{argument} holds {spec!r}, but needs names, Dense, Bucketed, Categorical or History."
            )
    first = specs[0] if specs and isinstance(specs[0], Categorical) and specs[0].separator is None else None
    if (
        first is None
        or first.column not in schema.names
        or kind_of(schema.field(first.column).type).startswith("lists")
    ):
        raise UsageError(f"{argument} must begin with the column of its ids, which are strings or integers.")
    return specs


def _columns_of(specs: Sequence[Any]) -> Iterator[str | None]:
    for spec in specs:
        yield from [spec] if isinstance(spec, str) else (spec.column, getattr(spec, "weights", None))
