"""Weakly connected components, in a number of rounds that grows with the logarithm of the graph's size."""

from __future__ import annotations

import torch

from flink_gpu.compute.graph.edges import SharedGraph
from flink_gpu.compute.linalg.block_math import Shelf
from flink_gpu.compute.linalg.exchange import reduce_integer


def connected_components(graph: SharedGraph) -> torch.Tensor:
    """Return, for each node, the lowest node of its component.

    A round is a product of the adjacency matrix and the labels, with min in place of the sum. Labels
    then jump to their roots, and edges that lie inside one component are dropped.
    """
    roots = torch.arange(graph.nodes, device=graph.device)
    edges = ((heads.long(), tails.long()) for heads, tails, _ in graph.read())
    while True:
        parents = roots.clone()
        crossing: Shelf[tuple[torch.Tensor, torch.Tensor]] = Shelf(graph.device)
        count = 0
        for heads, tails in edges:
            heads, tails = roots[heads], roots[tails]
            apart = (heads != tails).nonzero()[:, 0]
            highs, lows = torch.maximum(heads, tails)[apart], torch.minimum(heads, tails)[apart]
            parents.scatter_reduce_(0, highs, lows, "amin")
            crossing.add((highs, lows))
            count += len(apart)
        if reduce_integer(graph.group, count) == 0:
            return roots
        graph.group.all_reduce(parents, "min")
        while not torch.equal(roots := parents[parents], parents):
            parents = roots
        edges = (pair for pair in crossing if len(pair[0]))
