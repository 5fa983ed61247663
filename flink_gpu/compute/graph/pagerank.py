"""PageRank by power iteration. A node with no way out passes its score to the teleport targets."""

from __future__ import annotations

import torch

from flink_gpu.compute.graph.edges import SharedGraph
from flink_gpu.compute.linalg.block_math import Shelf, sums
from flink_gpu.compute.linalg.exchange import agree
from flink_gpu.compute.linalg.sparse import Csr
from flink_gpu.compute.linalg.threads import map_tiles, thread_count
from flink_gpu.errors import NumericalError


def pagerank(
    graph: SharedGraph,
    *,
    damping: float = 0.85,
    sources: torch.Tensor | None = None,
    iterations: int | None = None,
    max_iterations: int = 1000,
    tolerance: float = 1e-8,
) -> torch.Tensor:
    """Return each node's score; they sum to 1. With `sources`, the walk teleports only to those nodes.

    It stops when the scores change by at most `tolerance` in all, or after exactly `iterations`.
    """
    group, device, nodes = graph.group, graph.device, graph.nodes
    out_weights = torch.zeros(nodes, dtype=torch.float64, device=device)
    if nodes == 0:
        return out_weights
    incoming: Shelf[Csr] = Shelf(device)
    starts = []
    for matrix in graph.matrices(rows_are_heads=False):
        out_weights += sums(matrix, axis=0)
        start = 0
        for band in matrix.split(len(matrix.values) // thread_count(device) + 1024):
            incoming.add(band)
            starts.append(start)
            start += len(band)
    group.all_reduce(out_weights)
    shares = torch.where(out_weights > 0, damping / out_weights, 0)
    dangling = (out_weights == 0).nonzero()[:, 0]
    teleport = torch.full_like(out_weights, 1 / nodes)
    if sources is not None:
        teleport = teleport.zero_().index_fill_(0, sources, 1 / len(sources.unique()))

    scores, following, sent = teleport.clone(), torch.empty_like(teleport), torch.empty_like(teleport)
    for _ in range(iterations or max_iterations):
        torch.mul(scores, shares, out=sent)
        returning = 1 - damping + damping * scores[dangling].sum()
        torch.mul(teleport, returning / group.size, out=following)
        products = map_tiles(lambda band: band.times(sent[:, None]), incoming, device)
        for start, received in zip(starts, products, strict=True):
            following[start : start + len(received)] += received[:, 0]
        scores, following = group.all_reduce(following), scores
        if iterations is None:
            change = float(following.sub_(scores).abs_().sum())
            if agree(group, change <= tolerance):
                return scores
    if iterations is None:
        raise NumericalError(
            f"PageRank did not converge in {max_iterations} iterations: the scores still change by "
            f"{change:.1e}, and the tolerance is {tolerance:.1e}.\n"
            "Raise max_iterations or tolerance, or pass iterations= for a fixed number of rounds."
        )
    return scores
