"""A stored model as a batch function, for SQL and `map_batches`. Build one per worker."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings.export import vector_table
from flink_gpu.compute.embeddings.mapped_model import StoredEmbeddings
from flink_gpu.compute.embeddings.model import Trained
from flink_gpu.storage.paths import Location, as_path

Source = Location | Trained
Names = Sequence[str] | Tensor
"""Strings, or integer ids."""


class TripleScorer:
    """Scores (head, relation, tail) names. A triple with a name that training never saw scores NaN."""

    def __init__(self, folder: Source, *, device: torch.device | None = None) -> None:
        self._model = _open(folder, device)
        # A model with a custom decoder is refused now, and not at the first row.
        _ = self._model.decoder

    def __call__(self, heads: Names, relations: Names, tails: Names | None = None) -> Tensor:
        """Return one float32 score for each triple, on the scorer's device.

        A model with one relation also takes just heads and tails.
        """
        if tails is None:
            relations, tails = [self._model.only_relation()], relations
        columns = [_as_list(names) for names in (heads, relations, tails)]
        # A SQL literal may arrive as a column of length one.
        rows = max(map(len, columns)) if all(columns) else 0
        return self._model.score(*(names * rows if len(names) == 1 else names for names in columns))


class EntityLookup:
    """Maps entity names to their vectors. A name that training never saw gets a vector of NaN."""

    def __init__(self, folder: Source, *, device: torch.device | None = None) -> None:
        self._model = _open(folder, device)
        self.dim = self._model.config.dim

    def __call__(self, names: Names) -> Tensor:
        """Return float32 vectors of shape [len(names), dim], on the lookup's device."""
        return self._model.vectors(_as_list(names))


def entity_rows(shards: pa.Array, *, model: StoredEmbeddings) -> Iterator[dict[str, pa.Array]]:
    """The `id` and `vector` of the entities of some shards, for `flat_map_batches`."""
    for names, vectors in model.shards(shards.to_pylist()):
        for batch in vector_table(names, vectors.numpy()).to_batches():
            yield {"id": batch["id"], "vector": batch["vector"]}


def _as_list(names: Names) -> list[Any]:
    return names.tolist() if isinstance(names, Tensor) else list(names)


def _open(source: Source, device: torch.device | None) -> Trained:
    model = source if isinstance(source, Trained) else model_files.open_model(as_path(source))
    return model.to(device or torch.device("cpu"))
