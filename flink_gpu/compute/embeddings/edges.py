"""From Arrow edges with names to tensors of dense ids."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from flink_gpu.errors import DataError, UsageError

ONLY_RELATION = "edge"
"""The relation of a table that has no `relation` column."""

NAME_COLUMNS = ("head", "relation", "tail")
_NAMES = "integers or strings"
EDGE_COLUMNS = dict.fromkeys(NAME_COLUMNS, _NAMES) | {"weight": "numbers"}
NODE_COLUMNS = {"id": _NAMES, "vector": "arrays of numbers"}
LABEL_COLUMNS = {"id": _NAMES, "label": _NAMES}

EdgeSource: TypeAlias = pa.Table | Callable[[], Iterable[pa.Table]]
"""Edges: a table, or a function that reads them in pieces each time that it is called."""


def pieces_of(source: EdgeSource) -> Iterable[pa.Table]:
    return [source] if isinstance(source, pa.Table) else source()


class Vocabulary:
    """Names, in the order of their rows."""

    def __init__(self, names: pa.Array | Sequence[str]) -> None:
        self.names = as_names(names)
        self._rows: dict[str, int] | None = None

    def __len__(self) -> int:
        return len(self.names)

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self.names,)

    @classmethod
    def of(cls, *columns: pa.Array) -> Vocabulary:
        """The distinct names of some columns, sorted, so that ids do not depend on the rows' order."""
        names = pc.unique(pa.chunked_array(columns, pa.large_string()))
        return cls(names.take(pc.sort_indices(names)))

    def encode(self, names: pa.Array) -> torch.Tensor:
        """Each name's row, or -1 for a name that is unknown or NULL."""
        rows = pc.index_in(as_names(names), value_set=self.names).fill_null(-1)
        return torch.from_numpy(rows.to_numpy().astype(np.int64))

    def look_up(self, names: Iterable[str | None]) -> torch.Tensor:
        """`encode` for repeated small requests: the index is built once."""
        if self._rows is None:
            self._rows = {name: row for row, name in enumerate(self.names.to_pylist())}
        rows = self._rows
        return torch.tensor([-1 if n is None else rows.get(str(n), -1) for n in names], dtype=torch.int64)

    def decode(self, rows: torch.Tensor) -> list[str]:
        return self.names.take(pa.array(rows.cpu().numpy())).to_pylist()


@dataclass(frozen=True)
class EncodedGraph:
    """Training edges as (head, relation, tail) ids, in sorted order, with weights of mean 1."""

    entities: Vocabulary
    relations: Vocabulary
    triples_T3: torch.Tensor
    weights_T: torch.Tensor

    @classmethod
    def from_arrow(cls, edges: pa.Table) -> EncodedGraph:
        if not edges.num_rows:
            raise DataError("There are no edges to train on. Check the file or the query's filter.")
        heads, relations, tails = name_columns(edges)
        entities, relation_names = Vocabulary.of(heads, tails), Vocabulary.of(relations)
        if len(entities) < 2:
            raise DataError("The edges name only one entity, so there is nothing to rank it against.")
        triples_T3 = torch.stack(
            [entities.encode(heads), relation_names.encode(relations), entities.encode(tails)], dim=1
        )
        weights_T = _weights(edges)
        order_T = torch.from_numpy(np.lexsort((weights_T.numpy(), *triples_T3.numpy().T[::-1])))
        weights_T = weights_T[order_T]
        return cls(entities, relation_names, triples_T3[order_T], (weights_T / weights_T.mean()).float())

    def fingerprint(self) -> str:
        """A hash that changes with any name, edge or weight, but not with the rows' order."""
        digest = hashlib.sha256()
        for vocabulary in (self.entities, self.relations):
            for part in pack_names(vocabulary.names):
                digest.update(part.data)
        digest.update(self.triples_T3.numpy().data)
        digest.update(self.weights_T.numpy().data)
        return digest.hexdigest()


def encode_edges(edges: pa.Table, entities: Vocabulary, relations: Vocabulary) -> tuple[torch.Tensor, int]:
    """Return the ids of the edges whose names are all known, and how many other edges there are."""
    heads, relation_names, tails = name_columns(edges)
    triples_T3 = torch.stack(
        [entities.encode(heads), relations.encode(relation_names), entities.encode(tails)], dim=1
    )
    seen_T3 = triples_T3[(triples_T3 >= 0).all(1)]
    return seen_T3, len(triples_T3) - len(seen_T3)


def name_columns(edges: pa.Table) -> tuple[pa.Array, pa.Array, pa.Array]:
    """The head, relation and tail columns as strings."""
    columns = []
    for name in ("head", "relation", "tail"):
        if name not in edges.column_names:
            if name != "relation":
                raise UsageError(f"Edges need a {name!r} column; these have {edges.column_names}.")
            columns.append(pa.repeat(pa.scalar(ONLY_RELATION, pa.large_string()), edges.num_rows))
        elif edges[name].null_count:
            raise DataError(
                f"Column {name!r} is NULL in {edges[name].null_count:,} edges. Filter on {name} IS NOT NULL."
            )
        else:
            columns.append(as_names(edges[name]))
    return columns[0], columns[1], columns[2]


def as_names(names: Any) -> pa.Array:
    if not isinstance(names, pa.Array | pa.ChunkedArray):
        return pa.array(names, pa.large_string())
    names = names.cast(pa.large_string())
    return names.combine_chunks() if isinstance(names, pa.ChunkedArray) else names


def pack_names(names: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return int64 offsets that start at 0, and the UTF-8 bytes that they index."""
    _, offsets, text = names.buffers()
    ends = np.frombuffer(offsets, np.int64)[names.offset : names.offset + len(names) + 1]
    return ends - ends[0], np.frombuffer(text or b"", np.uint8)[ends[0] : ends[-1]].copy()


def name_part(names: pa.Array) -> dict[str, torch.Tensor]:
    """Names as the tensors that files hold."""
    offsets, text = pack_names(names)
    return {"name_offsets": torch.from_numpy(offsets), "name_bytes": torch.from_numpy(text)}


def part_names(part: Mapping[str, torch.Tensor]) -> pa.Array:
    """The inverse of `name_part`. The names share the tensors' memory."""
    offsets, text = part["name_offsets"].numpy(), part["name_bytes"].numpy()
    names = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))
    names.validate(full=True)
    return names


def checked_weights(edges: pa.Table) -> np.ndarray:
    weights = np.array(edges["weight"].cast(pa.float64(), safe=False).to_numpy())
    wrong = np.count_nonzero(~(np.isfinite(weights) & (weights >= 0)))
    if wrong:
        raise DataError(
            f"Column 'weight' is NULL, negative or not finite in {wrong:,} edges. "
            "Filter them out, or drop the column to weigh all edges alike."
        )
    return weights


def _weights(edges: pa.Table) -> torch.Tensor:
    if "weight" not in edges.column_names:
        return torch.ones(edges.num_rows, dtype=torch.float64)
    weights = checked_weights(edges)
    if not weights.any():
        raise DataError("Column 'weight' is 0 in every edge. Drop the column to weigh all edges alike.")
    return torch.from_numpy(weights / weights.max())
