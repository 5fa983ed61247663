"""A stored model as a batch function, for SQL and `map_batches`. Build one per worker."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from flink_gpu.compute.embeddings import model_files, predicting
from flink_gpu.compute.embeddings.answers import KnownEdges
from flink_gpu.compute.embeddings.edges import NAME_COLUMNS, as_names
from flink_gpu.compute.embeddings.export import vector_table
from flink_gpu.compute.embeddings.mapped_model import StoredEmbeddings
from flink_gpu.compute.embeddings.model import Trained
from flink_gpu.errors import UsageError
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


class BestAnswers:
    """The stage of `top_k`. It takes the `columns` of an edge that are given, and finds the missing one."""

    def __init__(
        self,
        model: Trained,
        columns: Sequence[str],
        known: KnownEdges,
        k: int,
        device: torch.device | None = None,
    ) -> None:
        self._model, self._known, self._k = _open(model, device), known, k
        self._columns = [NAME_COLUMNS.index(name) for name in columns]

    def answers(self, *names: pa.Array) -> predicting.Answers:
        parts = dict(zip(self._columns, map(as_names, names), strict=True))
        questions = predicting.questions(self._model, parts, len(names[0]))
        return predicting.best_answers(self._model, questions, self._known, self._k)

    def __call__(self, *names: pa.Array) -> tuple[np.ndarray | pa.Array, ...]:
        """Each answer's query, name, score and rank. A query without any keeps one row, of NULLs."""
        best = self.answers(*names)
        parents = np.concatenate([best.parents, np.setdiff1d(np.arange(len(names[0])), best.parents)])
        order = np.argsort(parents, kind="stable")
        places = pa.array(order, mask=order >= len(best.parents))
        found = best.names.cast(pa.string()), pa.array(best.scores), pa.array(best.ranks.astype(np.int32))
        return parents[order], *(column.take(places) for column in found)


def asked_of(model: Trained, columns: Collection[str]) -> tuple[list[str], int]:
    """The parts of an edge among the queries' `columns`, and the place of the part that is predicted."""
    given = [name for name in NAME_COLUMNS if name in columns]
    missing = [name for name in NAME_COLUMNS if name not in given]
    if len(missing) == 2 and "relation" in missing:
        model.only_relation()
        missing.remove("relation")
    if len(missing) != 1:
        raise UsageError(
            "The queries need two of the columns head, relation and tail, and the third is predicted. "
            f"They have {', '.join(given) or 'none'}. Drop or rename columns in a SELECT."
        )
    return given, NAME_COLUMNS.index(missing[0])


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
