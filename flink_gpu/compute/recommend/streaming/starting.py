"""What a stream's model begins with: features that no table has been fitted on, or a warm start's."""

from __future__ import annotations

import dataclasses

import numpy as np
import pyarrow as pa
import torch

from flink_gpu.checks import describe_size
from flink_gpu.compute import bundles
from flink_gpu.compute.recommend import networks
from flink_gpu.compute.recommend.config import StreamConfig
from flink_gpu.compute.recommend.features import Scaling
from flink_gpu.compute.recommend.keyed_features import KeyedFeatures
from flink_gpu.compute.recommend.layer import EmbeddingLayer, rows_of
from flink_gpu.compute.recommend.learning import Learning
from flink_gpu.compute.recommend.network_files import Recommender
from flink_gpu.compute.recommend.specs import DEFAULT_BUCKETS, NUMBERS, Bucketed
from flink_gpu.compute.recommend.stream_vocabulary import (
    MOST_COUNT,
    MOST_FEATURES,
    ROW_BYTES,
    StreamVocabulary,
)
from flink_gpu.compute.recommend.table_memory import VECTORS, row_bytes
from flink_gpu.compute.recommend.targets import Targets
from flink_gpu.errors import UsageError
from flink_gpu.kernels.category_keys import BUCKET_PLACES
from flink_gpu.storage.paths import AnyPath

# A stream has no quantiles yet, so its buckets are ranges of size: eight for each doubling.
_SIZES = 2 ** (np.arange(-10 * 8, 40 * 8) / 8)
_BOUNDS = pa.array(np.concatenate([-_SIZES[::-1], _SIZES]))
_LEAST_ROWS, _MOST_ROWS = 8 * BUCKET_PLACES, 2**31 - BUCKET_PLACES


def first_features(learning: Learning, old: Recommender | None) -> KeyedFeatures:
    """This also refuses what a stream cannot learn."""
    specs, targets, config = learning.specs, learning.label, learning.config
    assert isinstance(targets, Targets) and isinstance(config, StreamConfig)
    if len(specs.sparse) > MOST_FEATURES or any(count > MOST_COUNT for count in min_counts(learning)):
        raise UsageError(
            f"A stream takes up to {MOST_FEATURES:,} sparse features, with a min_count up to {MOST_COUNT}."
        )
    known = {
        spec.name: _BOUNDS if isinstance(spec, Bucketed) else pa.array([], pa.int64())
        for spec in specs.sparse
    }
    if old is None:
        _refuse_fitted_options(learning)
        scalings = [Scaling(np.zeros(spec.width or 1), np.ones(spec.width or 1)) for spec in specs.dense]
    else:
        earlier = old.features.objective
        assert isinstance(earlier, Targets)
        known |= {
            spec.name: old.features.known[spec.name] for spec in specs.sparse if isinstance(spec, Bucketed)
        }
        scalings, targets = list(old.features.scalings), dataclasses.replace(targets, labels=earlier.labels)
    features = KeyedFeatures(specs, scalings, known, targets)
    tables = [table for table in networks.tables_of(config, features).values() if table.shares is None]
    each = ROW_BYTES + sum(row_bytes(table.dim, config.sparse_optimizer) for table in tables)
    least = _LEAST_ROWS + len(specs.sparse)
    if tables and config.memory_budget < least * each:
        raise UsageError(f"memory_budget must be at least {describe_size(least * each)} for these features.")
    features.table_rows = (
        min(config.memory_budget // each if tables else least, _MOST_ROWS) // BUCKET_PLACES * BUCKET_PLACES
    )
    return features


def min_counts(learning: Learning) -> list[int]:
    return [getattr(spec, "min_count", None) or 1 for spec in learning.specs.sparse]


def take_over(
    old: Recommender, features: KeyedFeatures, vocabulary: StreamVocabulary, layer: EmbeddingLayer
) -> None:
    """Give the values of a warm start rows, with their vectors."""
    if isinstance(old.features, KeyedFeatures):
        earlier = old.places()
        owners = {name: earlier.keys for name, table in old.tables.items() if table.shares is None}
        shared = dict.fromkeys(owners, np.arange(earlier.shared_rows))
    else:
        keys = {spec.name: own for spec, own in features.keys_of_rows(old.features)}
        numbers = {spec.name: number for number, spec in enumerate(features.specs.sparse, 1)}
        owners = {
            name: keys[table.input or name] for name, table in old.tables.items() if table.shares is None
        }
        shared = {name: np.full(2, numbers[old.tables[name].input or name]) for name in owners}
    every = np.unique(np.concatenate([np.zeros(1, np.uint64), *owners.values()]))[1:]
    if lacking := int((vocabulary.place(every, 0) == 0).sum()):
        raise UsageError(
            f"memory_budget has no room for {lacking:,} of the warm start's {len(every):,} ids. Raise it."
        )
    for piece in old.pieces():
        name, vectors = piece["table"], piece[VECTORS]
        rows = rows_of(piece).numpy()
        places, is_shared = (
            vocabulary.find(owners[name][rows]),
            (rows < len(shared[name])) & (owners[name][rows] == 0),
        )
        places[is_shared] = shared[name][rows[is_shared]]
        is_kept = torch.from_numpy(places > 0)
        own = {
            "table": layer.tables[name].shares or name,
            "rows": torch.from_numpy(places)[is_kept],
            VECTORS: vectors[is_kept],
        }
        layer.load_pieces([own], are_all=False)


def refuse_to_replace(output: AnyPath, run_id: str | None = None) -> None:
    """A model that starts from nothing would take the place of one that jobs may be scoring with."""
    folder = bundles.RECOMMENDERS.at(output)
    if folder.exists() and (
        run_id is None or folder.open().manifest.get(bundles.STREAM, {}).get("run") != run_id
    ):
        raise UsageError(
            f"{output} holds a model, which an untrained one would replace. To go on from it, pass "
            "resume=True, savepoint= or warm_start=. Otherwise choose another output."
        )


def _refuse_fitted_options(learning: Learning) -> None:
    for spec in learning.specs.sparse:
        if getattr(spec, "max_size", None):
            raise UsageError(f"A stream's features share memory_budget, so {spec.name!r} takes no max_size.")
        if isinstance(spec, Bucketed) and spec.buckets != DEFAULT_BUCKETS:
            raise UsageError(
                f"A stream has no quantiles, so {spec.name!r} is cut by size. Leave out its buckets."
            )
    for each in learning.specs.dense:
        if learning.specs.kinds[each.column] not in NUMBERS and each.width is None:
            raise UsageError(
                f"A stream's model is built before its first row. Give Dense({each.column!r}, width=)."
            )
