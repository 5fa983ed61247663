"""Searching a persisted table, among the rows that pass a filter and have their query's values.

Queries with equal values form a group. Where a group's rows are few, they are gathered and searched alone,
so a narrow filter makes a search cheaper.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from flink_gpu.compute.linalg.corpus import Chunk, floats, prepare
from flink_gpu.compute.linalg.knn import Best, workspace_bytes
from flink_gpu.compute.linalg.stored_corpus import CorpusPart, StoredCorpus
from flink_gpu.kernels.score_terms import Terms
from flink_gpu.storage import key_search

# What a row costs beyond its products, in the time of one query's: where it lies, and when it is gathered.
_READING, _GATHERING = 8, 40
_CPU_GATHERED_BYTES = 16 << 20


class _Pick(NamedTuple):
    part: CorpusPart
    vectors_ND: torch.Tensor
    rows: np.ndarray


class _SmallGroups:
    """Groups that are searched in one go, since a search's fixed cost would outweigh that of their rows."""

    def __init__(self, best: Best, metric: str, device: torch.device) -> None:
        self._best, self._metric, self._device = best, metric, device
        self._members: list[np.ndarray] = []
        self._picks: list[_Pick] = []
        self._rows: list[int] = []
        self._queries = self._bytes = self._widest = 0

    def add(self, members: np.ndarray, picks: list[_Pick]) -> bool:
        """False for a group that is not small."""
        rows = sum(len(pick.rows) for pick in picks)
        size, room = rows * picks[0].vectors_ND[0].nbytes, _gathered_bytes(self._device)
        # A query needs a bound for its rows, and exact scores for several times its k.
        width, most_values = rows + 64 * self._best.k, workspace_bytes(self._device) // 4
        if 4 * size > room or 4 * len(members) * width > most_values:
            return False
        values = (self._queries + len(members)) * max(self._widest, width)
        if self._bytes + size > room or values > most_values:
            self.search()
        self._members.append(members)
        self._picks += picks
        self._rows.append(rows)
        self._queries += len(members)
        self._bytes += size
        self._widest = max(self._widest, width)
        return True

    def search(self) -> None:
        if self._members:
            among = torch.from_numpy(np.concatenate(self._members)).to(self._device)
            chunk = _copied(self._picks, self._metric, None)
            self._best.improve_apart(chunk, among, list(map(len, self._members)), self._rows)
        self._members, self._picks, self._rows = [], [], []
        self._queries = self._bytes = self._widest = 0


def search_stored(
    queries: torch.Tensor, corpus: StoredCorpus, k: int, match: Mapping[str, pa.Array]
) -> tuple[np.ndarray, np.ndarray]:
    """`Best.result`, on the host. `match` has, for some of the corpus's columns, each query's value."""
    best = Best(queries, min(k, max(1, corpus.rows)), corpus.metric)
    if match or corpus.has_filter:
        _search_groups(best, corpus, match, len(queries), queries.device)
    else:
        best.improve(filter(None, map(corpus.chunk, corpus.parts())))
    scores, positions = best.result()
    return scores.cpu().numpy(), positions.cpu().numpy()


def _search_groups(
    best: Best, corpus: StoredCorpus, match: Mapping[str, pa.Array], count: int, device: torch.device
) -> None:
    wanted = [_in_type(values, corpus.schema[name].arrow) for name, values in match.items()]
    order, starts = key_search.grouped(wanted) if match else (np.arange(count), np.array([0, count]))
    values = [column.take(order[starts[:-1]]) for column in wanted]
    is_possible = np.logical_and.reduce([v.is_valid().to_numpy(zero_copy_only=False) for v in values])
    picks: defaultdict[int, list[_Pick]] = defaultdict(list)

    def search_picks() -> None:
        small = _SmallGroups(best, corpus.metric, device)
        while picks:
            group, own = picks.popitem()
            members = order[starts[group] : starts[group + 1]]
            share = (len(members) + _READING) / (len(members) + _GATHERING)
            few = [pick for pick in own if len(pick.rows) < share * pick.part.run.rows]
            if len(few) < len(own):
                many = (pick for pick in own if len(pick.rows) >= share * pick.part.run.rows)
                chunks = (corpus.chunk(pick.part, pick.rows if match else None) for pick in many)
                best.improve(filter(None, chunks), torch.from_numpy(members).to(device))
            if few and not small.add(members, few):
                best.improve(_gathered(few, corpus.metric), torch.from_numpy(members).to(device))
        small.search()

    held_bytes = 0
    for part in corpus.parts():
        found = dict(_matching(corpus, part, list(match), values, is_possible)) if match else _allowed(part)
        if not found or (vectors_ND := corpus.vectors(part)[0]) is None:
            continue
        for group, rows in found.items():
            picks[group].append(_Pick(part, vectors_ND, rows))
        held_bytes += 0 if corpus.is_free_to_hold(part) else vectors_ND.nbytes
        if held_bytes > 4 * workspace_bytes(device):
            search_picks()
            held_bytes = 0
    search_picks()


def _allowed(part: CorpusPart) -> dict[int, np.ndarray]:
    assert part.allowed is not None
    return {0: np.flatnonzero(part.allowed)}


def _matching(
    corpus: StoredCorpus, part: CorpusPart, names: list[str], values: list[pa.Array], is_possible: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Each group of queries for which the part has rows, with those rows."""
    groups = corpus.groups(part, names)
    asked = key_search.find(groups.values, values)
    for own in np.flatnonzero((asked >= 0) & is_possible[asked]):
        rows = groups.rows[groups.starts[own] : groups.starts[own + 1]]
        if len(rows := rows if part.allowed is None else rows[part.allowed[rows]]):
            yield int(asked[own]), rows


def _in_type(values: pa.Array, arrow: pa.DataType) -> pa.Array:
    """Whole numbers in the corpus's type, with NULL for those that it cannot hold."""
    if values.type == arrow:
        return values
    narrowed = values.cast(arrow, safe=False)
    is_same = narrowed.cast(values.type).to_numpy() == values.to_numpy()
    return narrowed.take(pa.array(np.arange(len(values)), mask=~is_same))


def _gathered_bytes(device: torch.device) -> int:
    return workspace_bytes(device) if device.type == "cuda" else _CPU_GATHERED_BYTES


def _gathered(picks: list[_Pick], metric: str) -> Iterator[Chunk]:
    terms = None
    while picks:
        first_D = picks[0].vectors_ND[0]
        ends = np.cumsum([len(pick.rows) for pick in picks])
        count = int(np.searchsorted(ends, _gathered_bytes(first_D.device) // max(first_D.nbytes, 1))) + 1
        chunk = _copied(picks[:count], metric, terms)
        picks, terms = picks[count:], chunk.terms
        yield chunk


def _copied(picks: list[_Pick], metric: str, previous: Terms | None) -> Chunk:
    """The picked rows, side by side."""
    sizes = [len(pick.rows) for pick in picks]
    rows = np.concatenate([pick.rows for pick in picks])
    positions = rows + np.repeat([pick.part.run.first_row for pick in picks], sizes)
    first_ND = picks[0].vectors_ND
    rows_N, positions_N = torch.from_numpy(np.stack([rows, positions])).to(first_ND.device)
    gathered_ND = floats(first_ND[:0]).new_empty((len(rows), first_ND.shape[1]))
    for pick, own, out in zip(picks, rows_N.split(sizes), gathered_ND.split(sizes), strict=True):
        if pick.vectors_ND.is_floating_point():
            torch.index_select(pick.vectors_ND, 0, own, out=out)
        else:
            out.copy_(pick.vectors_ND[own])
    return Chunk(gathered_ND, prepare(gathered_ND, metric, previous), 0, positions_N=positions_N)
