"""Twenty rounds of PageRank, from a list of edges to the scores, beside SciPy's sparse products."""

from functools import partial

import numpy as np
import pyarrow as pa
import scipy.sparse

import flink_gpu as gpu
from benchmarks.linalg.bench import Bench

ROUNDS, DAMPING = 20, 0.85


def _scipy(heads: np.ndarray, tails: np.ndarray, nodes: int, form: str) -> np.ndarray:
    ends = (tails.astype(np.int32), heads.astype(np.int32))
    matrix = scipy.sparse.coo_array((np.ones(len(heads)), ends), (nodes, nodes)).asformat(form)
    degrees = np.bincount(heads, minlength=nodes)
    shares, dangling = DAMPING / np.maximum(degrees, 1), np.flatnonzero(degrees == 0)
    scores = np.full(nodes, 1 / nodes)
    for _ in range(ROUNDS):
        scores = matrix @ (scores * shares) + (1 - DAMPING + DAMPING * scores[dangling].sum()) / nodes
    return scores


def run(bench: Bench) -> None:
    count = bench.size(16_000_000, 100_000_000)
    nodes, random = count // 16, np.random.default_rng(0)
    heads = random.integers(nodes, size=count)
    heads[:nodes] = np.arange(nodes)
    tails = random.permutation(nodes)[(nodes * random.random(count) ** 3).astype(np.int64)]
    edges = gpu.from_arrow(bench.t_env, pa.table({"head": heads, "tail": tails}))
    table, expected, _ = bench.beside(
        f"PageRank, {count:,} edges",
        lambda: gpu.graph.pagerank(edges, iterations=ROUNDS, **bench.options),
        {f"SciPy, {form}": partial(_scipy, heads, tails, nodes, form) for form in ("csr", "coo")},
        0.8,
        runs=3,
    )
    np.testing.assert_allclose(gpu.to_numpy(table, "score"), expected)
