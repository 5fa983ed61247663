"""A graph as each rank holds it: its own share of the edges, over nodes numbered from 0.

Edges are never exchanged. Each rank multiplies by the matrix of its own edges, and the ranks combine their
vectors, so a node with very many edges costs no rank more than its share.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from flink_gpu.compute.linalg.sparse import Csr
from flink_gpu.distributed.collectives import Group
from flink_gpu.runtime import memory

# Heads, tails and weights. Unweighted edges have None.
EdgeBlock = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]

# Each matrix costs a pass over all nodes, so blocks are merged up to this many edges.
_MATRIX_EDGES = 1 << 26


@dataclass(frozen=True)
class SharedGraph:
    """`read` yields this rank's edges, on the device. An edge that is not `directed` leads both ways."""

    group: Group
    device: torch.device
    nodes: int
    read: Callable[[], Iterable[EdgeBlock]]
    directed: bool = True

    def arcs(self) -> Iterator[EdgeBlock]:
        """Yield the edges with a direction each. A loop is its own reverse."""
        for heads, tails, weights in self.read():
            yield heads, tails, weights
            if not self.directed:
                apart = heads != tails
                yield tails[apart], heads[apart], None if weights is None else weights[apart]

    def matrices(self, rows_are_heads: bool) -> Iterator[Csr]:
        """Yield float64 matrices, nodes by nodes, that add up to this rank's adjacency matrix."""
        limit = _MATRIX_EDGES
        if self.device.type == "cuda":  # Sorting an edge takes about 80 bytes.
            limit = min(limit, memory.allowed_bytes(self.device) // 320)
        waiting: list[EdgeBlock] = []
        for block in self.arcs():
            waiting.append(block)
            if sum(len(part[0]) for part in waiting) >= limit:
                yield self._merge(waiting, rows_are_heads)
                waiting = []
        if waiting:
            yield self._merge(waiting, rows_are_heads)

    def _merge(self, blocks: list[EdgeBlock], rows_are_heads: bool) -> Csr:
        heads, tails = (torch.cat([block[0] for block in blocks]), torch.cat([block[1] for block in blocks]))
        weights = [block[2] for block in blocks if block[2] is not None]
        values = torch.cat(weights).double() if weights else torch.ones_like(heads, dtype=torch.float64)
        rows, columns = (heads, tails) if rows_are_heads else (tails, heads)
        return Csr.from_entries(rows, columns, values, (self.nodes, self.nodes))
