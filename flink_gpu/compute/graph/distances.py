"""Shortest paths, by products of the adjacency matrix and a sparse frontier with (min, +) for (+, ×).

A round costs only the edges that leave the nodes which the last one improved, and an exchange between the
ranks. A graph like a road map takes thousands of thin rounds, so there one rank runs Dijkstra's algorithm.
"""

from __future__ import annotations

import math

import torch

from flink_gpu.compute.graph import dijkstra
from flink_gpu.compute.graph.edges import SharedGraph
from flink_gpu.compute.linalg.block_math import Shelf, least_by_group
from flink_gpu.compute.linalg.exchange import agree, reduce_integer

# Nodes, the distances offered to them, and the nodes that the offers come from.
Offers = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

_THIN_NODES = 1024
_LEAST_THIN_ROUNDS = 16
# Giving up after so many rounds has cost about a tenth of what Dijkstra's algorithm will.
_EDGES_PER_THIN_ROUND = 500_000


def shortest_paths(
    graph: SharedGraph, sources: torch.Tensor, max_distance: float = math.inf
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each node's distance from the nearest source, and the node before it on such a path.

    Weights must not be negative; without them, this is breadth-first search. A node that is not reached
    has an infinite distance. It and the sources have predecessor -1. Of equally short paths, that with the
    fewest edges counts, and then that through the lowest node.
    """
    outgoing = Shelf(graph.device, graph.matrices(rows_are_heads=True))
    distances = torch.full((graph.nodes,), math.inf, dtype=torch.float64, device=graph.device)
    predecessors = torch.full_like(distances, -1, dtype=torch.int64)
    frontier = sources.unique()
    distances[frontier] = 0
    edges = reduce_integer(graph.group, sum(len(matrix.values) for matrix in outgoing))
    patience = max(_LEAST_THIN_ROUNDS, edges // _EDGES_PER_THIN_ROUND)
    while len(frontier):
        if len(frontier) <= max(_THIN_NODES, graph.nodes // 100):
            patience -= 1
            if patience == 0 and agree(graph.group, dijkstra.fits(graph.nodes, edges)):
                del outgoing, distances, predecessors
                return dijkstra.on_first_rank(graph, sources.unique(), max_distance)
        found = [(frontier[:0], distances[:0], frontier[:0])]
        for matrix in outgoing:
            lengths, entries = matrix.entries_of(frontier)
            heads = frontier.repeat_interleave(lengths, output_size=len(entries))
            tails, offered = matrix.indices[entries].long(), distances[heads] + matrix.values[entries]
            better = ((offered < distances[tails]) & (offered <= max_distance)).nonzero()[:, 0]
            found.append(_best((tails[better], offered[better], heads[better])))
        # Node numbers are exact in float64, which lets one exchange carry all three.
        own = torch.cat([torch.stack([part.double() for part in offers], dim=1) for offers in found])
        nodes, offered, heads = torch.cat(graph.group.all_gather(own)).unbind(1)
        frontier, offered, heads = _best((nodes.long(), offered, heads.long()))
        distances[frontier], predecessors[frontier] = offered, heads
    return distances, predecessors


def _best(offers: Offers) -> Offers:
    """Keep each node's shortest offer, and of equal ones that from the lowest node."""
    nodes, distances, heads = offers
    distinct, which = nodes.unique(return_inverse=True)
    least = least_by_group(distances, which, len(distinct))
    heads = heads.masked_fill(distances > least[which], torch.iinfo(torch.int64).max)
    return distinct, least, least_by_group(heads, which, len(distinct))
