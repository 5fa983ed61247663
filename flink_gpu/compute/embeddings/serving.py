"""A stored model as a batch function, for SQL and `map_batches`. Build one per worker."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flink_gpu.compute.embeddings import storage
from flink_gpu.compute.embeddings.model import Embeddings

Source = str | os.PathLike[str] | Embeddings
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
        entities_ED = self._model.entities_ED
        rows = self._model.entity_names.look_up(_as_list(names)).to(entities_ED.device)
        return entities_ED[rows.clamp_min(0)].masked_fill_((rows < 0)[:, None], math.nan)


def _as_list(names: Names) -> list[Any]:
    return names.tolist() if isinstance(names, Tensor) else list(names)


def _open(source: Source, device: torch.device | None) -> Embeddings:
    model = source if isinstance(source, Embeddings) else storage.load(Path(source))
    return model.to(device or torch.device("cpu"))
