"""Exact nearest neighbours, beside faiss's flat index on the CPU, and matmul plus topk on a GPU."""

import os
from unittest import mock

import numpy as np
import torch
from threadpoolctl import threadpool_info

import flink_gpu as gpu
from benchmarks.linalg.bench import Bench, Call

K, COLUMNS = 10, 128


def run(bench: Bench) -> None:
    rows, count = bench.size(500_000, 1_000_000), bench.size(2000, 10_000)
    array, corpus = bench.points(rows, COLUMNS)
    queries = array[:count] + np.random.default_rng(1).standard_normal((count, COLUMNS), np.float32)
    table = gpu.from_numpy(bench.t_env, queries)

    def search() -> np.ndarray:
        found = gpu.linalg.knn(table, corpus, K, "l2", device=bench.device)
        return gpu.to_numpy(found, "neighbor", order_by=["id", "neighbor_rank"]).reshape(-1, K)

    name, baseline = ("torch, matmul and topk", _torch) if bench.on_gpu else ("faiss-cpu, flat", _faiss)
    what = f"kNN, {count:,} queries in {rows:,} x {COLUMNS}"
    found, expected = bench.beside(what, search, {name: baseline(queries, array)}, 1, on_gpu=3)
    # The baselines rank in float32, so a near tie may come out the other way round.
    bench.report.add("Places with the baseline's neighbour", f"{(found == expected).mean():.2%}")


def _faiss(queries: np.ndarray, corpus: np.ndarray) -> Call:
    # Its own OpenBLAS is old, and takes its slowest kernels on a processor that it does not know.
    kernels = next(library["architecture"] for library in threadpool_info() if "architecture" in library)
    with mock.patch.dict(os.environ, OPENBLAS_CORETYPE=kernels):
        import faiss

    index = faiss.IndexFlatL2(COLUMNS)
    index.add(corpus)
    return lambda: index.search(queries, K)[1]


def _torch(queries: np.ndarray, corpus: np.ndarray) -> Call:
    torch.set_float32_matmul_precision("highest")
    left, right = torch.from_numpy(queries).cuda(), torch.from_numpy(corpus).cuda()
    halves = right.square().sum(dim=1) / -2

    def search() -> np.ndarray:
        parts = [torch.addmm(halves, tile, right.T).topk(K).indices for tile in left.split(1024)]
        return torch.cat(parts).cpu().numpy()

    return search
