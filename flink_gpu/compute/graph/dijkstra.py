"""Shortest paths in one rank's memory, with the answers that the rounds of `distances.py` would give."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import dijkstra

from flink_gpu.compute.graph.edges import SharedGraph
from flink_gpu.compute.linalg.block_math import HOST
from flink_gpu.compute.linalg.exchange import in_step
from flink_gpu.compute.linalg.sparse import Csr
from flink_gpu.runtime.discovery import free_host_memory

# Each is held in several forms on its way.
_EDGE_BYTES, _NODE_BYTES = 80, 64


def fits(nodes: int, edges: int) -> bool:
    return max(nodes, edges) < 2**31 and _NODE_BYTES * nodes + _EDGE_BYTES * edges < free_host_memory() // 2


def on_first_rank(
    graph: SharedGraph, sources: torch.Tensor, max_distance: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The distances and predecessors, on every rank."""
    arcs = _gathered(graph)
    if graph.group.rank == 0:
        matrix, starts = Csr.from_entries(*arcs, (graph.nodes,) * 2).scipy, sources.cpu().numpy()
        distances = dijkstra(matrix, indices=starts, min_only=True, limit=max_distance)
        predecessors = _predecessors(arcs, distances, starts)
    else:
        distances, predecessors = np.empty(graph.nodes), np.empty(graph.nodes, np.int32)
    shared = [graph.group.broadcast(torch.from_numpy(part)) for part in (distances, predecessors)]
    return shared[0].to(graph.device), shared[1].to(graph.device, torch.int64)


def _gathered(graph: SharedGraph) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """All heads, tails and weights on the first rank, and none on the others."""
    ends = torch.empty(0, dtype=torch.int32)
    nothing: Any = (ends, ends, ends.double())
    columns = [[like] for like in nothing]
    for heads, tails, weights in in_step(graph.group, graph.arcs(), nothing):
        own = heads, tails, torch.ones(len(heads)) if weights is None else weights
        for column, part, like in zip(columns, own, nothing, strict=True):
            column += graph.group.all_to_all([part.to(HOST, like.dtype), *[like] * (graph.group.size - 1)])
    return torch.cat(columns[0]), torch.cat(columns[1]), torch.cat(columns[2])


def _predecessors(arcs: tuple[torch.Tensor, ...], distances: np.ndarray, sources: np.ndarray) -> np.ndarray:
    heads, tails, weights = (part.numpy() for part in arcs)
    nodes, offers = len(distances), distances.take(heads) + weights
    on_paths = np.flatnonzero((offers == distances.take(tails)) & (offers < np.inf))
    heads, tails = heads[on_paths], tails[on_paths]
    has_choices = len(tails) + len(sources) > np.isfinite(distances).sum()
    if has_choices and not (weights == 1).all():
        # Counting edges also keeps a cycle of weight 0 from closing on itself.
        ways = scipy.sparse.csr_array((np.ones(len(heads)), (heads, tails)), (nodes, nodes))
        hops = dijkstra(ways, indices=sources, min_only=True, unweighted=True)
        is_direct = hops[heads] + 1 == hops[tails]
        heads, tails = heads[is_direct], tails[is_direct]
    lowest = np.full(nodes, nodes, np.int32)
    np.minimum.at(lowest, tails, heads)
    lowest[lowest == nodes] = -1
    return lowest
