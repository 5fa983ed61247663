"""Exact nearest neighbours over a corpus that arrives chunk by chunk.

A fast kernel bounds the scores of each small group of rows, with rounding allowed for. The k groups with the
highest bounds are scored again, directly and in float64, which gives a score that the k-th neighbour must
reach. Then so are the few other groups whose bound reaches it. The answer therefore depends neither on the
device nor on how the corpus is cut, and the host waits for the device only between those steps.

Shapes: Q queries, K neighbours, G groups, R rows in a group, P pairs, D values in a vector.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import torch

from flink_gpu.compute.linalg.corpus import LONGEST, SHORTEST, Chunk, floats, width_mismatch
from flink_gpu.compute.linalg.threads import map_tiles, thread_count
from flink_gpu.kernels.knn_bounds import group_count, write_bounds
from flink_gpu.kernels.score_terms import GROUP, rounding_error
from flink_gpu.runtime import memory
from flink_gpu.runtime.shares import share_bounds

# Fewer queries at once would make the products wait for memory.
_LEAST_QUERIES = 256
_CPU_WORKSPACE_BYTES = 64 << 20
_CPU_RESCORED_VALUES = 1 << 16


class Best:
    """Each query's best rows so far. The order in which rows are offered does not matter.

    The best comes first: the largest cosine or dot product, or the smallest Euclidean distance. Of equal
    scores the earlier row wins. A zero vector has cosine 0 with everything, and a vector that holds NaN or
    infinity matches nothing.
    """

    def __init__(self, queries: torch.Tensor, k: int, metric: str) -> None:
        self._queries_QD, self.k, self._metric = floats(queries), k, metric
        self._scores_QK = self._queries_QD.new_full((len(queries), k), -math.inf, dtype=torch.float64)
        self._positions_QK = torch.full_like(self._scores_QK, -1, dtype=torch.int64)

    def improve(self, chunks: Iterable[Chunk], among: torch.Tensor | None = None) -> None:
        """Offer the chunks' rows to all queries, or to those `among`."""
        whole = self._queries_QD, self._scores_QK, self._positions_QK
        queries, scores_QK, positions_QK = whole if among is None else (part[among] for part in whole)
        k, device = scores_QK.shape[1], queries.device
        workspace = workspace_bytes(device)
        for segment in _segments(chunks if len(queries) else (), queries, k, workspace):
            searches = (
                _Search(queries[tile], scores_QK[tile], positions_QK[tile], self._metric, segment)
                for tile in _query_tiles(
                    len(queries), segment.groups + 8 * k * segment.group, device, workspace
                )
            )
            for _ in map_tiles(_Search.run, searches, device):
                pass
        if among is not None:
            self._scores_QK[among], self._positions_QK[among] = scores_QK, positions_QK

    def improve_apart(
        self, chunk: Chunk, among: torch.Tensor, queries: Sequence[int], rows: Sequence[int]
    ) -> None:
        """Many small searches as one: the next `queries[i]` of `among` get the chunk's next `rows[i]`."""
        if chunk.rows_ND.shape[1] != self._queries_QD.shape[1]:
            raise width_mismatch(self._queries_QD.shape[1], chunk.rows_ND.shape[1])
        scores_QK, positions_QK = self._scores_QK[among], self._positions_QK[among]
        workspace = workspace_bytes(among.device)
        segment = _Segment([chunk], [max(rows)], self.k, max(rows), workspace)
        search = _SearchApart(self._queries_QD[among], scores_QK, positions_QK, self._metric, segment)
        search.divide(queries, rows)
        search.run()
        self._scores_QK[among], self._positions_QK[among] = scores_QK, positions_QK

    def result(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The float64 scores and the corpus positions, both [Q, K]. An unfilled place has position -1."""
        return (self._scores_QK.abs().sqrt() if self._metric == "l2" else self._scores_QK), self._positions_QK


def workspace_bytes(device: torch.device) -> int:
    """What one thread may take for its bounds, and as much again for rows that are not cached."""
    return min(1 << 30, memory.allowed_bytes(device) // 32) if device.type == "cuda" else _CPU_WORKSPACE_BYTES


class _Segment:
    """Chunks that are searched together, with the rows that a query has in each. Groups count end to end."""

    def __init__(
        self, chunks: list[Chunk], sizes: list[int], k: int, most_groups: int, workspace: int
    ) -> None:
        self.chunks, self.workspace, first_ND = chunks, workspace, chunks[0].rows_ND
        self.group = GROUP
        if not first_ND.is_cuda:
            # Ranking a group costs the CPU about as much as rescoring a value, and the best size evens them.
            best = max(math.sqrt(sum(sizes) / max(k * first_ND.shape[1], 1)), sum(sizes) / most_groups, 2)
            self.group = min(GROUP, 2 ** math.ceil(math.log2(best)))
        self.starts = [0, *itertools.accumulate(group_count(size, self.group) for size in sizes)]
        self.groups = self.starts[-1]
        self.dtype = functools.reduce(torch.promote_types, (chunk.terms.norms_N.dtype for chunk in chunks))
        self.center_D = chunks[0].terms.center_D


def _segments(chunks: Iterable[Chunk], queries: torch.Tensor, k: int, workspace: int) -> Iterator[_Segment]:
    most_groups = max(1, workspace // (4 * min(max(len(queries), 1), _LEAST_QUERIES)))
    most_bytes = workspace if queries.is_cuda else 4 * workspace
    held: list[Chunk] = []
    groups = size = 0
    for chunk in chunks:
        if chunk.rows_ND.shape[1] != queries.shape[1]:
            raise width_mismatch(queries.shape[1], chunk.rows_ND.shape[1])
        held.append(chunk)
        groups += group_count(len(chunk.rows_ND))
        size += 0 if chunk.is_cached else chunk.rows_ND.nbytes
        if groups >= most_groups or size >= most_bytes:
            yield _Segment(held, [len(each.rows_ND) for each in held], k, most_groups, workspace)
            held, groups, size = [], 0, 0
    if held:
        yield _Segment(held, [len(each.rows_ND) for each in held], k, most_groups, workspace)


def _query_tiles(queries: int, values_each: int, device: torch.device, workspace: int) -> list[slice]:
    most = max(1, min(workspace // (4 * values_each), 1 << 16 if device.type == "cuda" else 1024))
    threads = thread_count(device)
    count = max(
        math.ceil(queries / most), min(threads * math.ceil(queries / (most * threads)), queries // 32)
    )
    return [slice(*share_bounds(queries, tile, count)) for tile in range(count)]


class _Search:
    """Improves some queries' best rows, in place, by one segment. For l2, a score is minus the square."""

    def __init__(
        self,
        queries_QD: torch.Tensor,
        scores_QK: torch.Tensor,
        positions_QK: torch.Tensor,
        metric: str,
        segment: _Segment,
    ) -> None:
        self._scores_QK, self._positions_QK = scores_QK, positions_QK
        self._metric, self._segment = metric, segment
        self._finite_Q = queries_QD.isfinite().all(dim=1)
        exact_QD = torch.where(self._finite_Q[:, None], queries_QD.double(), 0)
        self._exact_QD = _unit(exact_QD) if metric == "cosine" else exact_QD
        self._centered_QD = self._exact_QD if segment.center_D is None else exact_QD - segment.center_D
        self._norms_Q = torch.linalg.vector_norm(self._centered_QD, dim=1)
        unusual_Q = (self._norms_Q > LONGEST) | ((self._norms_Q < SHORTEST) & (self._norms_Q > 0))
        self._dtype = (
            torch.float64 if unusual_Q.any() else torch.promote_types(queries_QD.dtype, segment.dtype)
        )
        # The terms of a float32 chunk stay that coarse, whatever type the product has.
        coarsest = min(
            (chunk.terms.norms_N.dtype for chunk in segment.chunks), key=lambda each: each.itemsize
        )
        self._error = rounding_error(queries_QD.shape[1], coarsest)
        self._most_pairs = max(segment.workspace // (32 * segment.group), 1)

    def run(self) -> None:
        bounds_QG = self._bounds()
        count, k = self._scores_QK.shape
        best_QK = bounds_QG.topk(min(k, self._segment.groups), dim=1, sorted=False).indices
        numbers_Q = torch.arange(count, device=bounds_QG.device)
        query_P = numbers_Q[:, None].expand_as(best_QK).flatten()
        scores_PR, positions_PR = self._rescore(query_P, best_QK.flatten())
        found = torch.cat([scores_PR.view(count, -1), self._scores_QK], dim=1)
        self._merge(query_P, scores_PR, positions_PR, found.topk(k, dim=1, sorted=False).values.amin(dim=1))

        # One step below the floor, so that a tie passes and a bound of -inf does not.
        floors_Q = self._floors().to(self._dtype).nextafter(bounds_QG.new_full((), -math.inf))
        passes_QG = bounds_QG.scatter_(1, best_QK, -math.inf) > floors_Q[:, None]
        del bounds_QG
        for query_P, group_P in self._pairs(passes_QG):
            self._merge(query_P, *self._rescore(query_P, group_P), self._scores_QK[:, -1])

    def _for_kernel(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._centered_QD.to(self._dtype), (self._norms_Q * self._error).to(self._dtype)

    def _bounds(self) -> torch.Tensor:
        segment, (queries_QD, slacks_Q) = self._segment, self._for_kernel()
        bounds_QG = queries_QD.new_empty((len(queries_QD), segment.groups))

        def write(at: int) -> None:
            chunk, own_QG = segment.chunks[at], bounds_QG[:, segment.starts[at] : segment.starts[at + 1]]
            write_bounds(queries_QD, slacks_Q, chunk.rows_ND, chunk.terms, own_QG, segment.group)

        # Where the queries are too few to share among threads, the chunks are shared.
        for _ in map_tiles(write, range(len(segment.chunks)), bounds_QG.device):
            pass
        return bounds_QG

    def _floors(self) -> torch.Tensor:
        """The k-th best score of each query, in the kernel's terms."""
        floors_Q = self._scores_QK[:, -1]
        if self._metric == "l2":
            floors_Q = floors_Q / 2 + self._norms_Q.square() * (0.5 - self._error)
        return floors_Q.masked_fill(~self._finite_Q, math.inf).nan_to_num(math.inf, math.inf, -math.inf)

    def _pairs(self, passes_QG: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The queries and groups that pass. They are few, unless very many rows tie."""
        total = int(passes_QG.count_nonzero())
        step = passes_QG.shape[1] if total <= self._most_pairs else max(1, self._most_pairs // len(passes_QG))
        for start in range(0, passes_QG.shape[1] if total else 0, step):
            query_P, group_P = passes_QG[:, start : start + step].nonzero(as_tuple=True)
            if len(query_P):
                yield query_P, group_P + start

    def _rescore(self, query_P: torch.Tensor, group_P: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The exact scores and positions of the groups' rows. What can match nothing scores -inf."""
        segment, group, device = self._segment, self._segment.group, group_P.device
        sorted_P, order_P = group_P.sort()
        query_P = query_P[order_P]
        cuts = torch.searchsorted(sorted_P, torch.tensor(segment.starts, device=device)).tolist()
        places_PR = sorted_P[:, None] * group + torch.arange(group, device=device)
        scores, positions = [], []
        for chunk, start, first, last in zip(segment.chunks, segment.starts, cuts, cuts[1:], strict=False):
            if first == last:
                continue
            rows_PR = places_PR[first:last] - start * group
            inside_PR = rows_PR.clamp(max=len(chunk.rows_ND) - 1)
            own_PR = self._scores(query_P[first:last], inside_PR, chunk.rows_ND)
            absent_PR = rows_PR != inside_PR
            if chunk.excluded_N is not None:
                absent_PR |= chunk.excluded_N[inside_PR]
            scores.append(own_PR.masked_fill_(absent_PR, -math.inf))
            positions.append(
                rows_PR + chunk.first_row if chunk.positions_N is None else chunk.positions_N[inside_PR]
            )
        unsorted_P = order_P.argsort()
        return self._matchable(torch.cat(scores), query_P)[unsorted_P], torch.cat(positions)[unsorted_P]

    def _matchable(self, scores_PR: torch.Tensor, query_P: torch.Tensor) -> torch.Tensor:
        scores_PR.nan_to_num_(-math.inf, -math.inf, -math.inf)
        return scores_PR.masked_fill_(~self._finite_Q[query_P, None], -math.inf)

    def _scores(self, query_P: torch.Tensor, rows_PR: torch.Tensor, rows_ND: torch.Tensor) -> torch.Tensor:
        values = self._segment.workspace // 32 if rows_ND.is_cuda else _CPU_RESCORED_VALUES
        step = max(1, values // (self._segment.group * max(1, rows_ND.shape[1])))
        parts = zip(query_P.split(step), rows_PR.split(step), strict=True)
        return torch.cat([self._score(query, rows, rows_ND) for query, rows in parts])

    def _score(self, query_P: torch.Tensor, rows_PR: torch.Tensor, rows_ND: torch.Tensor) -> torch.Tensor:
        left_P1D = self._exact_QD.index_select(0, query_P)[:, None]
        right_PRD = rows_ND.index_select(0, rows_PR.flatten()).unflatten(0, rows_PR.shape).double()
        if self._metric == "l2":
            return -right_PRD.sub_(left_P1D).square_().sum(dim=2)
        if self._metric == "dot":
            return right_PRD.mul_(left_P1D).sum(dim=2)
        norms_PR = torch.linalg.vector_norm(right_PRD, dim=2)
        return torch.where(norms_PR == 0, 0, right_PRD.mul_(left_P1D).sum(dim=2) / norms_PR)

    def _merge(
        self,
        query_P: torch.Tensor,
        scores_PR: torch.Tensor,
        positions_PR: torch.Tensor,
        least_Q: torch.Tensor,
    ) -> None:
        """Take in the rows that score at least `least_Q`."""
        pairs, places = ((scores_PR >= least_Q[query_P, None]) & (scores_PR > -math.inf)).nonzero(
            as_tuple=True
        )
        count, k = self._scores_QK.shape
        numbers_Q = torch.arange(count, device=query_P.device)
        owners = torch.cat([numbers_Q[:, None].expand(count, k).flatten(), query_P[pairs]])
        scores = torch.cat([self._scores_QK.flatten(), scores_PR[pairs, places]])
        positions = torch.cat([self._positions_QK.flatten(), positions_PR[pairs, places]])
        # Stable sorts keep equal scores in corpus order.
        order = positions.argsort()
        order = order[scores[order].argsort(descending=True, stable=True)]
        owners, by_owner = owners[order].sort(stable=True)
        firsts_QK = torch.searchsorted(owners, numbers_Q)[:, None] + torch.arange(k, device=query_P.device)
        kept_QK = order[by_owner[firsts_QK]]
        self._scores_QK.copy_(scores[kept_QK])
        self._positions_QK.copy_(positions[kept_QK])


class _SearchApart(_Search):
    """Each query has its own range of the one chunk's rows, and its groups count from that range's start."""

    def divide(self, queries: Sequence[int], rows: Sequence[int]) -> None:
        self._ranges = list(zip(_slices(queries), _slices(rows), strict=True))
        ends = [
            (own.start, own.stop - 1)
            for asking, own in self._ranges
            for _ in range(asking.start, asking.stop)
        ]
        self._firsts_Q, self._lasts_Q = torch.tensor(ends, device=self._norms_Q.device).unbind(dim=1)

    def _bounds(self) -> torch.Tensor:
        [chunk], group, (queries_QD, slacks_Q) = self._segment.chunks, self._segment.group, self._for_kernel()
        bounds_QG = queries_QD.new_full((len(queries_QD), self._segment.groups), -math.inf)
        for own, rows in self._ranges:
            own_QG = bounds_QG[own, : group_count(rows.stop - rows.start, group)]
            write_bounds(
                queries_QD[own], slacks_Q[own], chunk.rows_ND[rows], chunk.terms.of(rows), own_QG, group
            )
        return bounds_QG

    def _rescore(self, query_P: torch.Tensor, group_P: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        [chunk], group = self._segment.chunks, self._segment.group
        assert chunk.positions_N is not None and chunk.excluded_N is None
        starts_P = self._firsts_Q[query_P] + group_P * group
        rows_PR = starts_P[:, None] + torch.arange(group, device=group_P.device)
        inside_PR = torch.minimum(rows_PR, self._lasts_Q[query_P, None])
        scores_PR = self._scores(query_P, inside_PR, chunk.rows_ND).masked_fill_(
            rows_PR != inside_PR, -math.inf
        )
        return self._matchable(scores_PR, query_P), chunk.positions_N[inside_PR]


def _slices(sizes: Sequence[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0))))


def _unit(vectors: torch.Tensor) -> torch.Tensor:
    norms = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
    return torch.where(norms > 0, vectors / norms, 0)
