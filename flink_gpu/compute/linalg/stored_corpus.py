"""A persisted table as the corpus of a search. What is made of its vectors stays in the worker's cache.

Deleted rows stay in place and are masked, so that a new version only adds its new blocks to the device.
Positions count them too.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from flink_gpu.compute.linalg.corpus import Chunk, excluding, floats, prepare
from flink_gpu.kernels.score_terms import Terms
from flink_gpu.runtime.batches import IrregularVectorError
from flink_gpu.runtime.devices import to_tensor
from flink_gpu.storage import key_search
from flink_gpu.storage.predicates import Predicate, Tree
from flink_gpu.storage.runs import Run
from flink_gpu.storage.table_rows import StoredRows


class CorpusPart(NamedTuple):
    """Neighbouring rows, and which of them are neither deleted nor filtered out. None stands for all."""

    run: Run
    allowed: np.ndarray | None


class Groups(NamedTuple):
    """A part's rows by their values: those with `values[i]` are `rows[starts[i] : starts[i + 1]]`."""

    values: list[pa.Array]
    rows: np.ndarray
    starts: np.ndarray

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self.values, self.rows, self.starts))


class StoredCorpus:
    """One search's view of the table. A NULL vector matches nothing."""

    def __init__(self, table: StoredRows, vector: str, metric: str, where: Tree | None = None) -> None:
        table.require_dense([vector])
        self.rows, self.schema, self.metric, self.has_filter = table.rows, table.schema, metric, bool(where)
        self._blocks, self._table, self._vector = table.manifest.blocks, table.with_deleted_rows(), vector
        self._where, self._where_key = where and Predicate(where, table.schema), json.dumps(where)
        self._first: Terms | None = None
        self._width: int | None = None

    def parts(self) -> Iterator[CorpusPart]:
        """The parts in which a row is allowed."""
        for run in self._table.batches(None, lambda: [self._vector], one_by_one=True):
            blocks = [self._blocks[opened.index] for opened in run.blocks]
            if not self._where and not any(block.deleted for block in blocks):
                yield CorpusPart(run, None)
            elif not self._where or any(map(self._where.may_hold_in, blocks)):
                allowed = run.kept(
                    ("allowed", self._where_key),
                    partial(self._allowed, run),
                    attrgetter("nbytes"),
                    state=[block.stamp for block in blocks],
                )
                if not self._where or allowed.any():
                    yield CorpusPart(run, allowed)

    def chunk(self, part: CorpusPart, only: np.ndarray | None = None) -> Chunk | None:
        """The part's allowed rows, or `only` some of them, masked in place. None where all are NULL."""
        run, key = part.run, (self._vector, self.metric)
        given_ND, is_whole = self.vectors(part)
        if given_ND is None:
            return None
        rows_ND, first = floats(given_ND), self._first
        # All chunks share the first one's centre, which changes when that is prepared anew.
        center = None if first is None or first.center_D is None else _Same(first.center_D)
        state = (first is None and self.metric == "l2", center, None if is_whole else _Same(part.allowed))
        terms = run.kept(
            key, partial(prepare, rows_ND, self.metric, first), attrgetter("nbytes"), state=state
        )
        self._first = first or terms
        is_cached = rows_ND is given_ND and run.columns[self._vector].on_device() is not None
        if only is not None:
            allowed = np.zeros(run.rows, bool)
            allowed[only] = True
            terms, excluded_N = _masked(terms, allowed)
        elif part.allowed is not None:
            terms, excluded_N = run.kept(
                (*key, self._where_key),
                partial(_masked, terms, part.allowed),
                lambda masked: masked[0].norms_N.nbytes + masked[1].nbytes,
                state=(_Same(terms), _Same(part.allowed)),
            )
        else:
            excluded_N = None
        return Chunk(rows_ND, terms, run.first_row, is_cached, excluded_N)

    def vectors(self, part: CorpusPart) -> tuple[torch.Tensor | None, bool]:
        """The part's vectors, with NaNs for a NULL, and whether those of excluded rows are there too."""
        column, device = part.run.columns[self._vector], self._table.device
        valid = column.valid()
        if valid is None:
            try:
                return self._checked(to_tensor(column.dense(device, self._width))), True
            except IrregularVectorError:
                valid = np.ones(part.run.rows, bool)  # The odd one may be a deleted row.
        present = np.flatnonzero(valid if part.allowed is None else valid & part.allowed)
        if not len(present):
            return None, False
        try:
            vectors = floats(to_tensor(column.take(present).dense(device, self._width)))
        except IrregularVectorError as irregular:
            row = part.run.first_row + present[irregular.row]
            raise irregular.explain(self._vector, f"row {row:,} of the searched table") from None
        spread = vectors.new_full((part.run.rows, vectors.shape[1]), math.nan)
        spread[present] = vectors
        return self._checked(spread), False

    def is_free_to_hold(self, part: CorpusPart) -> bool:
        """Whether a cache holds the part's vectors in the form that `vectors` gives."""
        column = part.run.columns[self._vector]
        if self._table.device.is_accelerator:
            return column.on_device() is not None
        return column.valid() is None and all(block.is_cached(self._vector) for block in part.run.blocks)

    def groups(self, part: CorpusPart, names: Sequence[str]) -> Groups:
        def build() -> Groups:
            columns = [part.run.arrow(name) for name in names]
            rows, starts = key_search.grouped(columns)
            return Groups([column.take(rows[starts[:-1]]) for column in columns], rows, starts)

        return part.run.kept(("groups", *names), build, attrgetter("nbytes"))

    def take(self, column: str, positions: np.ndarray) -> pa.Array:
        """A column's values at `positions`, NULL for -1."""
        return self._table.take(column, positions)

    def _allowed(self, run: Run) -> np.ndarray:
        allowed = np.concatenate([self._blocks[opened.index].alive() for opened in run.blocks])
        return allowed & self._where.passes(run.arrow) if self._where else allowed

    def _checked(self, vectors: torch.Tensor) -> torch.Tensor:
        self._width = vectors.shape[1]
        return vectors


class _Same:
    """Compares by identity, and keeps its object alive, so that no other can take its address."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)


def _masked(terms: Terms, allowed: np.ndarray) -> tuple[Terms, torch.Tensor]:
    excluded_N = torch.from_numpy(~allowed).to(terms.norms_N.device)
    return excluding(terms, excluded_N), excluded_N
