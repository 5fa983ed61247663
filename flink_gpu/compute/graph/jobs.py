"""The graph gangs. Each reads the edges as its "input" and, if given, "nodes", and writes "result"."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from flink_gpu.compute.graph import components, pagerank
from flink_gpu.compute.graph.distances import shortest_paths
from flink_gpu.compute.graph.edges import EdgeBlock, SharedGraph
from flink_gpu.compute.linalg.exchange import even_bounds
from flink_gpu.compute.linalg.ids import Ids, build_dictionary, holds_strings, read_ids
from flink_gpu.compute.linalg.task import Gang
from flink_gpu.errors import DataError


def run_pagerank(gang: Gang, layout: dict[str, Any], sources: Sequence[Any] | None, **options: Any) -> None:
    graph, ids = _read_graph(gang, **layout)
    scores = pagerank.pagerank(
        graph, sources=None if sources is None else _codes(gang, ids, sources), **options
    )
    own = _own_nodes(graph)
    gang.write("result", pa.table({"node": ids[own], "score": scores[own].cpu().numpy()}))


def run_components(gang: Gang, layout: dict[str, Any]) -> None:
    graph, ids = _read_graph(gang, **layout)
    own = _own_nodes(graph)
    roots = components.connected_components(graph)[own].cpu().numpy()
    gang.write("result", pa.table({"node": ids[own], "component": ids.take(roots)}))


def run_paths(
    gang: Gang, layout: dict[str, Any], sources: Sequence[Any], limit: float, counts_hops: bool
) -> None:
    graph, ids = _read_graph(gang, **layout)
    own = _own_nodes(graph)
    found = shortest_paths(graph, _codes(gang, ids, sources), limit)
    distances, predecessors = (part[own].cpu().numpy() for part in found)
    columns = {
        "node": ids[own],
        "distance": pa.array(distances, mask=distances == math.inf).cast(
            "int64" if counts_hops else "double"
        ),
        "predecessor": ids.take(pa.array(predecessors, mask=predecessors < 0)),
    }
    gang.write("result", pa.table(columns))


def _read_graph(
    gang: Gang, head: str, tail: str, weight: str | None, node: str | None, directed: bool
) -> tuple[SharedGraph, pa.Array]:
    edges = gang.inputs["input"]

    def all_ids() -> Iterator[Ids]:
        listed = () if node is None else read_ids(gang.inputs["nodes"], node)
        return itertools.chain(read_ids(edges, head), read_ids(edges, tail), listed)

    dictionary = build_dictionary(gang.group, gang.device, all_ids, holds_strings(edges, head))

    def read() -> Iterator[EdgeBlock]:
        weights = (
            itertools.repeat(None)
            if weight is None
            else (_checked(part[0], weight) for part in edges.tensors([weight]))
        )
        heads, tails = (map(dictionary.encode, read_ids(edges, name)) for name in (head, tail))
        return zip(heads, tails, weights, strict=False)

    return SharedGraph(gang.group, gang.device, len(dictionary), read, directed), dictionary.ids


def _checked(weights: torch.Tensor, column: str) -> torch.Tensor:
    bad = ~((weights >= 0) & weights.isfinite())
    if bad.any():
        raise DataError(
            f"Column {column!r} holds the weight {float(weights[bad][0]):g}, but weights must be finite and "
            "not negative.\n"
            "Filter out or replace such edges."
        )
    return weights


def _codes(gang: Gang, ids: pa.Array, sources: Sequence[Any]) -> torch.Tensor:
    codes = pc.index_in(pa.array(sources, ids.type), value_set=ids).fill_null(-1).to_pylist()
    if -1 in codes:
        raise DataError(
            f"The graph has no node {sources[codes.index(-1)]!r}.\n"
            "A node without edges must be listed in nodes=."
        )
    return torch.tensor(codes, device=gang.device)


def _own_nodes(graph: SharedGraph) -> slice:
    bounds = even_bounds(graph.nodes, graph.group.size)
    return slice(bounds[graph.group.rank], bounds[graph.group.rank + 1])
