"""A trained network's outputs for some rows, and its figures over a gang's shares of a table."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from flink_gpu.checks import check_count
from flink_gpu.compute.bundles import Bundle
from flink_gpu.compute.linalg.exchange import in_step
from flink_gpu.compute.recommend.columns import keys_of
from flink_gpu.compute.recommend.features import Features, Objective
from flink_gpu.compute.recommend.keyed_features import KeyedFeatures
from flink_gpu.compute.recommend.layer import EmbeddingLayer
from flink_gpu.compute.recommend.metrics import Result
from flink_gpu.compute.recommend.network_files import Recommender
from flink_gpu.compute.recommend.networks import outputs_of
from flink_gpu.compute.recommend.parquet_rows import ParquetRows
from flink_gpu.compute.recommend.specs import column_kind
from flink_gpu.compute.recommend.stream_vocabulary import Places
from flink_gpu.compute.recommend.targets import Share, Targets
from flink_gpu.distributed.collectives import Group
from flink_gpu.distributed.gang import Gang
from flink_gpu.errors import DataError, UsageError

_BATCH_ROWS = 8192
_GROUP = "group"


class Scorer:
    """A network, its tables and its features. In a gang, all ranks must call `evaluate` together."""

    def __init__(self, features: Features, network: nn.Module, layer: EmbeddingLayer, group: Group) -> None:
        self.features, self.objective = features.with_label(None), features.objective
        self._network, self._layer, self._group = network, layer, group
        self._places: Places | None = None

    @staticmethod
    def load(
        model: Recommender, module: nn.Module | None, device: torch.device, group: Group | None = None
    ) -> Scorer:
        network, config = model.network(module).to(device), model.config
        tables = {name: dataclasses.replace(table, init_scale=0.0) for name, table in model.tables.items()}
        limits: dict[str, Any] = {"shard_rows": config.shard_rows, "device_budget": config.device_budget}
        if model.bundle.folder is not None:
            layer = EmbeddingLayer(
                tables, None, device, optimizer=None, check_ids=False, in_place=model.mapped()
            )
        else:
            layer = EmbeddingLayer(tables, group, device, optimizer=None, check_ids=False, **limits)
            layer.load_pieces(model.pieces(), are_all=not model.stream)
        scorer = Scorer(model.features, network, layer, group or Group())
        scorer._places = model.places() if model.stream else None
        return scorer

    def take_changes(self, changes: Recommender, module: nn.Module | None) -> None:
        """Move to a later version of a stream's model, of whose tables `changes` has only the new files."""
        self._network = changes.network(module).to(self._layer.device)
        self.features, self.objective = changes.features.with_label(None), changes.features.objective
        self._layer.load_pieces(changes.pieces(), are_all=False)
        changes.places(self._places)

    @property
    def is_stateless(self) -> bool:
        return self._layer.cache_hit_rate is None

    @torch.no_grad()
    def outputs(self, encoded: Mapping[str, Any]) -> Tensor:
        """On the CPU, from what the features made of some rows."""
        if self._places is not None:
            encoded = KeyedFeatures.with_rows(encoded, self._places.find)
        embedded, width = self._layer(encoded), self.objective.width
        dense = torch.from_numpy(encoded["dense"]).to(self._layer.device)
        return (
            outputs_of(self._network, dense, embedded, width).cpu()
            if len(dense)
            else torch.empty(0, width).float()
        )

    def score_all(
        self, batches: Iterable[pa.RecordBatch], objective: Objective, by: str | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """This rank's outputs, and what `objective` makes of the same rows. `by` adds their groups' keys."""
        features, outputs, parts = self.features, [], []
        # A rank that has run out of rows still serves its shard to the others.
        for batch in in_step(self._group, bounded(batches), None):
            outputs.append(self.outputs(features.no_rows() if batch is None else features(batch)))
            if batch is not None:
                parts.append(
                    objective(batch)
                    | ({} if by is None else {_GROUP: keys_of(batch.column(by)).view(np.int64)})
                )
        own = {
            name: torch.from_numpy(np.concatenate([part[name] for part in parts]))
            for name in next(iter(parts), ())
        }
        # A rank without rows learns the entries' shapes from one that has some.
        empty = max(
            self._group.all_gather_objects({name: each[:0].clone() for name, each in own.items()}), key=len
        )
        if not empty:
            raise DataError("The table has no rows to evaluate. Check its source and its filters.")
        return torch.cat(outputs), own or empty

    def evaluate(self, share: Share, objective: Objective, by: str | None = None, k: int = 0) -> Result:
        names = dict.fromkeys([*self.features.columns, *objective.columns, *filter(None, [by])])
        outputs, rows = self.score_all(share.arrow(list(names)), objective, by)
        groups: Any = None if by is None else (rows[_GROUP].numpy().view(np.uint64), k)
        return objective.measure(outputs, rows, self._group, groups)


@dataclass(frozen=True)
class Evaluation:
    """What a table is judged by. Called, it is the body of a gang."""

    targets: Targets
    by: str | None
    k: int

    @staticmethod
    def create(
        features: Features,
        schema: pa.Schema,
        positive: Any,
        weight: str | None,
        by: str | None,
        k: int | None,
    ) -> Evaluation:
        if not isinstance(trained := features.objective, Targets):
            raise UsageError(
                "Two towers have no label to be evaluated by. Compare their recommendations in a query."
            )
        if k is not None and by is None:
            raise UsageError("k counts the best rows of each group. Pass by= too.")
        targets = dataclasses.replace(trained.spelled(schema, positive), weight=weight, mean_weight=1.0)
        targets.check_columns(schema)
        features.specs.check_columns(schema)
        if by is not None:
            column_kind(schema, by, ("strings", "integers"), "by")
        return Evaluation(targets, by, check_count(10 if k is None else k, "k"))

    @property
    def columns(self) -> list[str]:
        return [*self.targets.columns, *filter(None, [self.by])]

    def __call__(
        self, gang: Gang, bundle: Bundle, table: ParquetRows | None = None, module: nn.Module | None = None
    ) -> Result:
        """It reads `table` in place, or else the gang's "input"."""
        share: Share = gang.inputs["input"] if table is None else table.share(gang.rank, gang.size)
        scorer = Scorer.load(Recommender(bundle), module, gang.device, gang.group)
        return scorer.evaluate(share, self.targets.with_negatives(share, gang.group), self.by, self.k)


def bounded(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return (batch.slice(at, _BATCH_ROWS) for batch in batches for at in range(0, len(batch), _BATCH_ROWS))
