"""Scores from a trained network: as a stage, for SQL, and over a gang's shares of a table."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from flink_gpu.compute.bundles import Bundle
from flink_gpu.compute.linalg.exchange import in_step
from flink_gpu.compute.recommend.feature_fitting import Share
from flink_gpu.compute.recommend.features import Features
from flink_gpu.compute.recommend.labels import Label
from flink_gpu.compute.recommend.layer import EmbeddingLayer
from flink_gpu.compute.recommend.metrics import Metrics, measure
from flink_gpu.compute.recommend.network_files import Recommender
from flink_gpu.compute.recommend.networks import logits_of
from flink_gpu.compute.recommend.parquet_rows import ParquetRows
from flink_gpu.distributed.collectives import Group
from flink_gpu.distributed.gang import Gang
from flink_gpu.errors import UsageError

_BATCH_ROWS = 8192


class Scorer:
    """A network, its tables and its features. In a gang, all ranks must call `evaluate` together."""

    def __init__(self, features: Features, network: nn.Module, layer: EmbeddingLayer, group: Group) -> None:
        self.features = features.with_label(None)
        self._network, self._layer, self._group = network, layer, group

    @staticmethod
    def load(
        model: Recommender, module: nn.Module | None, device: torch.device, group: Group | None = None
    ) -> Scorer:
        network, config = model.network(module).to(device), model.config
        tables = {name: dataclasses.replace(table, init_scale=0.0) for name, table in model.tables.items()}
        limits: dict[str, Any] = {"shard_rows": config.shard_rows, "device_budget": config.device_budget}
        layer = EmbeddingLayer(tables, group, device, optimizer=None, check_ids=False, **limits)
        layer.load_pieces(model.pieces())
        return Scorer(model.features, network, layer, group or Group())

    @property
    def is_stateless(self) -> bool:
        return self._layer.cache_hit_rate is None

    @torch.no_grad()
    def logits(self, encoded: Mapping[str, Any]) -> Tensor:
        """On the CPU, from what the features made of some rows."""
        embedded = self._layer(encoded)
        dense = torch.from_numpy(encoded["dense"]).to(self._layer.device)
        return logits_of(self._network, dense, embedded).cpu() if len(dense) else torch.empty(0).float()

    def evaluate(self, share: Share, label: Label) -> Metrics:
        features = self.features
        batches = _bounded(share.arrow(list(dict.fromkeys([*features.columns, label.column]))))
        logits, labels = [torch.empty(0).float()], [torch.empty(0).float()]
        # A rank that has run out of rows still serves its shard to the others.
        for batch in in_step(self._group, batches, None):
            logits.append(self.logits(features.no_rows() if batch is None else features(batch)))
            labels += [] if batch is None else [torch.from_numpy(label(batch))]
        return measure(torch.cat(logits), torch.cat(labels), self._group)


class Predictor:
    """The stage that gives each row's probability of being positive. Threads may share one."""

    def __init__(
        self, columns: Sequence[str], device: torch.device, model: Bundle, module: Sequence[nn.Module] = ()
    ) -> None:
        self._columns = list(columns)
        self._scorer = Scorer.load(Recommender(model), module[0] if module else None, device)
        is_safe = self._scorer.is_stateless and not module
        self._lock: AbstractContextManager[Any] = nullcontext() if is_safe else threading.Lock()

    def __call__(self, *columns: pa.Array) -> np.ndarray:
        scores = [np.empty(0, np.float32)]
        for batch in _bounded([pa.RecordBatch.from_arrays(list(columns), self._columns)]):
            encoded = self._scorer.features(batch)
            with self._lock:
                scores.append(self._scorer.logits(encoded).sigmoid().numpy())
        return np.concatenate(scores)


def declared_predictor(bundle: Bundle, inputs: pa.Schema, device: torch.device) -> Predictor:
    """For SQL and Java, which name the inputs themselves."""
    model = Recommender(bundle).check()
    if missing := [name for name in model.features.columns if name not in inputs.names]:
        raise UsageError(
            f"The model's inputs lack {missing[0]!r}. Declare these columns, under these names: "
            f"{', '.join(model.features.columns)}."
        )
    model.features.specs.check_columns(inputs)
    return Predictor(inputs.names, device, bundle)


def evaluate(
    gang: Gang,
    bundle: Bundle,
    label: Label,
    table: ParquetRows | None = None,
    module: nn.Module | None = None,
) -> Metrics:
    """The body of a gang. It reads `table` in place, or else its "input"."""
    share: Share = gang.inputs["input"] if table is None else table.share(gang.rank, gang.size)
    if label.negative is None:
        label = label.fitted(share.arrow([label.column]), gang.group, needs_both=False)
    return Scorer.load(Recommender(bundle), module, gang.device, gang.group).evaluate(share, label)


def label_for(features: Features, schema: pa.Schema, positive: Any) -> Label:
    """The label of a table that is to be evaluated, whose columns are checked."""
    label = features.label
    assert label is not None
    label = label if positive is None else Label.create(schema, label.column, positive)
    label.check_column(schema)
    features.specs.check_columns(schema)
    return label


def _bounded(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return (batch.slice(at, _BATCH_ROWS) for batch in batches for at in range(0, len(batch), _BATCH_ROWS))
