"""Exact nearest neighbours, beside faiss's flat index on the CPU, and matmul plus topk on a GPU."""

import importlib.util

import numpy as np
import torch
from pyflink.table import Table

import flink_gpu as gpu
from benchmarks.linalg.bench import Bench, Timed

K, COLUMNS = 10, 128


def time_search(bench: Bench, queries: np.ndarray, corpus: Table) -> Timed:
    """Return the seconds, and the neighbours as one row for each query."""

    def search(queries: Table, corpus: Table) -> np.ndarray:
        found = gpu.linalg.knn(queries, corpus, K, "l2", device=bench.device)
        return gpu.to_numpy(found, "neighbor", order_by=["id", "neighbor_rank"])

    table = gpu.from_numpy(bench.t_env, queries)
    seconds, found = bench.ours(lambda: search(table, corpus), 2, idle=lambda: search(bench.tiny, bench.tiny))
    return seconds, found.reshape(-1, K)


def run(bench: Bench) -> None:
    rows, count = bench.size(500_000, 1_000_000), bench.size(2000, 10_000)
    array, table = bench.points(rows, COLUMNS)
    queries = array[:count] + np.random.default_rng(1).standard_normal((count, COLUMNS), np.float32)
    what = f"kNN, {count:,} queries in {rows:,} x {COLUMNS}"
    seconds, found = time_search(bench, queries, table)
    if bench.on_gpu:
        baseline, expected = _time_torch(bench, queries, array)
        bench.report.seconds(what, seconds, "torch, matmul and topk", baseline, 3)
    elif importlib.util.find_spec("faiss"):
        import faiss

        index = faiss.IndexFlatL2(COLUMNS)
        index.add(array)
        baseline, (_, expected) = bench.best(lambda: index.search(queries, K), repeats=2)
        bench.beside_libraries(what, seconds, {"faiss-cpu, flat": baseline})
    else:
        bench.report.add(what, f"{seconds:.3g} s", "faiss-cpu is not installed")
        return
    # The baselines rank in float32, so a near tie may come out the other way round.
    bench.report.add("Places with the baseline's neighbour", f"{(found == expected).mean():.2%}")


def _time_torch(bench: Bench, queries: np.ndarray, corpus: np.ndarray) -> Timed:
    torch.set_float32_matmul_precision("highest")
    left, right = torch.from_numpy(queries).cuda(), torch.from_numpy(corpus).cuda()
    halves = right.square().sum(dim=1) / -2

    def search() -> np.ndarray:
        parts = [torch.addmm(halves, tile, right.T).topk(K).indices for tile in left.split(1024)]
        return torch.cat(parts).cpu().numpy()

    return bench.best(search, repeats=4)
