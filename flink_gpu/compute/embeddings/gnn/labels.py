"""Labels: from tables of `id` and `label` to node ids and class numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from flink_gpu.checks import check_columns
from flink_gpu.compute.embeddings.edges import LABEL_COLUMNS, Vocabulary, as_names
from flink_gpu.compute.embeddings.splitting import check_ratios
from flink_gpu.errors import DataError

LabelPieces = Iterable[pa.Table | pa.RecordBatch]


@dataclass(frozen=True)
class Labels:
    """Distinct nodes in ascending order, each with its row of `classes`."""

    nodes_U: Tensor
    classes_U: Tensor
    classes: Vocabulary
    are_integers: bool
    unseen: int
    """How many labels name a node that the graph lacks."""

    @classmethod
    def read(cls, pieces: LabelPieces, ids_of: Callable[[pa.Array], Tensor], argument: str) -> Labels:
        """A NULL label is no label. `ids_of` gives -1 for an unknown name."""
        ids, texts, unseen = [torch.empty(0, dtype=torch.int64)], [as_names([])], 0
        are_integers = False
        for piece in pieces:
            names, labels = _columns(piece, argument)
            are_integers = pa.types.is_signed_integer(piece["label"].type)
            ids_U = ids_of(names)
            ids.append(ids_U[ids_U >= 0])
            texts.append(labels.filter(pa.array((ids_U >= 0).numpy())))
            unseen += len(ids_U) - len(ids[-1])
        classes = Vocabulary.of(*texts)
        pairs_U2 = np.unique(np.stack([torch.cat(ids), classes.encode(pa.chunked_array(texts))], 1), axis=0)
        if not len(pairs_U2):
            raise DataError(
                f"None of the {unseen:,} ids in {argument} is a node of the graph. Check that the tables "
                "spell names alike."
                if unseen
                else f"There is no label in {argument}. Check the file or the query's filter."
            )
        repeats = np.flatnonzero(np.diff(pairs_U2[:, 0]) == 0)
        if len(repeats):
            first, second = classes.decode(torch.from_numpy(pairs_U2[repeats[0] : repeats[0] + 2, 1].copy()))
            raise DataError(
                f"A node of {argument} has both the labels {first[:80]!r} and {second[:80]!r}, and a "
                "classifier takes one. Keep one row for each id."
            )
        nodes_U, classes_U = torch.from_numpy(pairs_U2.T.copy())
        return cls(nodes_U, classes_U, classes, are_integers, unseen)

    def numbered_as(self, classes: Vocabulary) -> Tensor:
        """Each node's row of other `classes`, or -1."""
        return classes.encode(self.classes.names)[self.classes_U]

    def span(self, start: int, stop: int) -> slice:
        """Where the nodes from `start` up to `stop` are."""
        return slice(*torch.searchsorted(self.nodes_U, torch.tensor([start, stop])).tolist())


def split_labels(labels: pa.Table, ratios: Sequence[float], seed: int) -> list[pa.Table]:
    """Training, validation and test labels by `ratios`, whatever the rows' order."""
    check_ratios(ratios)
    names, texts = _columns(labels, "labels")
    nodes = Vocabulary.of(names)
    places = np.random.default_rng(seed).permutation(len(nodes))[nodes.encode(names).numpy()]
    bounds = np.round(np.cumsum(ratios)[:2] / sum(ratios) * len(nodes))
    rows = pa.table({"id": names.cast(pa.string()), "label": texts.cast(pa.string())})
    return [rows.filter(np.searchsorted(bounds, places, side="right") == part) for part in range(3)]


def _columns(piece: pa.Table | pa.RecordBatch, argument: str) -> tuple[pa.Array, pa.Array]:
    check_columns(piece.schema, argument, LABEL_COLUMNS)
    piece = piece.filter(piece["label"].is_valid())
    if piece["id"].null_count:
        raise DataError(f"Column 'id' of {argument} is NULL in some rows. Filter on id IS NOT NULL.")
    return as_names(piece["id"]), as_names(piece["label"])
