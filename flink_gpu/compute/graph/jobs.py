"""The graph gangs. Each reads the edges as its "input" and, if given, "nodes", and writes "result"."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from flink_gpu.checks import holds_strings
from flink_gpu.compute.graph import components, pagerank
from flink_gpu.compute.graph.distances import shortest_paths
from flink_gpu.compute.graph.edges import EdgeBlock, SharedGraph
from flink_gpu.compute.linalg.ids import IdArray, build_dictionary, read_ids
from flink_gpu.distributed.gang import Gang
from flink_gpu.errors import DataError
from flink_gpu.runtime.shares import share_bounds


class GraphJob:
    """Reads the graph. Each method writes the rows of this rank's share of the nodes."""

    def __init__(
        self, gang: Gang, head: str, tail: str, weight: str | None, node: str | None, directed: bool
    ) -> None:
        edges = gang.inputs["input"]

        def all_ids() -> Iterator[IdArray]:
            listed = () if node is None else read_ids(gang.inputs["nodes"], node)
            return itertools.chain(read_ids(edges, head), read_ids(edges, tail), listed)

        strings = holds_strings(edges.schema, head, "head")
        dictionary = build_dictionary(gang.group, gang.device, all_ids, strings)

        def read() -> Iterator[EdgeBlock]:
            weights = (
                itertools.repeat(None)
                if weight is None
                else (_checked(part[0], weight) for part in edges.tensors([weight]))
            )
            heads, tails = (map(dictionary.encode, read_ids(edges, name)) for name in (head, tail))
            return zip(heads, tails, weights, strict=False)

        self._gang, self._ids, self._counts_hops = gang, dictionary.ids, weight is None
        self._graph = SharedGraph(gang.group, gang.device, len(dictionary), read, directed)
        self._own = slice(*share_bounds(len(dictionary), gang.group.rank, gang.group.size))

    def pagerank(self, sources: Sequence[Any] | None, **options: Any) -> None:
        codes = None if sources is None else self._codes(sources)
        self._write(score=pagerank.pagerank(self._graph, sources=codes, **options)[self._own].cpu().numpy())

    def components(self) -> None:
        roots = components.connected_components(self._graph)[self._own].cpu().numpy()
        self._write(component=self._ids.take(roots))

    def paths(self, sources: Sequence[Any], limit: float) -> None:
        found = shortest_paths(self._graph, self._codes(sources), limit)
        distances, predecessors = (part[self._own].cpu().numpy() for part in found)
        reached = pa.array(distances, mask=distances == math.inf)
        self._write(
            distance=reached.cast("int64" if self._counts_hops else "double"),
            predecessor=self._ids.take(pa.array(predecessors, mask=predecessors < 0)),
        )

    def _write(self, **columns: Any) -> None:
        self._gang.write("result", pa.table({"node": self._ids[self._own], **columns}))

    def _codes(self, sources: Sequence[Any]) -> torch.Tensor:
        codes = pc.index_in(pa.array(sources, self._ids.type), value_set=self._ids).fill_null(-1).to_pylist()
        if -1 in codes:
            raise DataError(
                f"The graph has no node {sources[codes.index(-1)]!r}.\n"
                "A node without edges must be listed in nodes=."
            )
        return torch.tensor(codes, device=self._gang.device)


def _checked(weights: torch.Tensor, column: str) -> torch.Tensor:
    bad = ~((weights >= 0) & weights.isfinite())
    if bad.any():
        raise DataError(
            f"Column {column!r} holds the weight {float(weights[bad][0]):g}, but weights must be finite and "
            "not negative.\n"
            "Filter out or replace such edges."
        )
    return weights
