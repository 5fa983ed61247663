"""`bfs` and `shortest_paths` on graphs with very long paths, from a list of edges, beside SciPy."""

from functools import partial

import numpy as np
import pyarrow as pa
import scipy.sparse
from scipy.sparse.csgraph import dijkstra

import flink_gpu as gpu
from benchmarks.linalg.bench import Bench


def _roads(side: int) -> pa.Table:
    """A grid with a third of its streets missing, in no order."""
    random, nodes = np.random.default_rng(0), np.arange(side * side).reshape(side, side)
    heads = np.concatenate([nodes[:, :-1].ravel(), nodes[:-1].ravel()])
    tails = np.concatenate([nodes[:, 1:].ravel(), nodes[1:].ravel()])
    kept = random.permutation(np.flatnonzero((random.random(len(heads)) < 2 / 3) | (heads < side)))
    return pa.table({"head": heads[kept], "tail": tails[kept], "weight": 0.1 + random.random(len(kept))})


def _chain(nodes: int) -> pa.Table:
    return pa.table({"head": np.arange(nodes - 1), "tail": np.arange(1, nodes), "weight": np.ones(nodes - 1)})


def _scipy(edges: pa.Table, counts_hops: bool) -> np.ndarray:
    heads, tails, weights = (column.to_numpy() for column in edges.columns)
    ends = heads.astype(np.int32), tails.astype(np.int32)
    matrix = scipy.sparse.csr_array((weights, ends), (tails.max() + 1,) * 2)
    return dijkstra(matrix, False, 0, return_predecessors=True, unweighted=counts_hops)[0]


def run(bench: Bench) -> None:
    roads, chain = _roads(bench.size(1000, 1000)), _chain(bench.size(100_000, 100_000))
    for search, edges, what, least in (
        (gpu.graph.shortest_paths, roads, f"{len(roads):,} roads", 1 / 3),
        (gpu.graph.bfs, roads, f"{len(roads):,} roads", 1 / 3),
        (gpu.graph.bfs, chain, f"a chain of {len(chain) + 1:,} nodes", None),
    ):
        table, expected = bench.beside(
            f"{search.__name__}, {what}",
            partial(search, gpu.from_arrow(bench.t_env, edges), 0, directed=False, **bench.options),
            {"SciPy": partial(_scipy, edges, search is gpu.graph.bfs)},
            least,
            on_gpu=least,
        )
        found = gpu.to_arrow(table)
        distances = found["distance"].cast(pa.float64()).fill_null(np.inf)
        np.testing.assert_allclose(distances, expected[found["node"]])
