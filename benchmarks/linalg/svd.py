"""The ten largest singular values and their right vectors. Neither side is made to compute u."""

from functools import partial

import numpy as np
import pyarrow as pa
import scipy.sparse
import scipy.sparse.linalg
from sklearn.utils.extmath import randomized_svd

import flink_gpu as gpu
from benchmarks.linalg.bench import Bench
from flink_gpu.linalg import Matrix

K = 10


def run(bench: Bench) -> None:
    _dense(bench)
    _sparse(bench)


def _dense(bench: Bench) -> None:
    rows, columns = bench.size(2_000_000, 2_000_000), 512 if bench.on_gpu else 128
    array, table = bench.points(rows, columns)
    matrix = Matrix.from_rows(table)
    baselines = {
        "NumPy, Gram and eigh": lambda: np.linalg.eigh((array.T @ array).astype(float)),
        "scikit-learn, randomised": lambda: randomized_svd(array, K, n_iter=2, random_state=0),
    }
    (_, found, _), (values, _), _ = bench.beside(
        f"SVD, {rows:,} x {columns}", lambda: matrix.svd(K, **bench.options), baselines, 0.8, runs=3
    )
    np.testing.assert_allclose(found, np.sqrt(values[::-1][:K]), rtol=1e-3)


def _sparse(bench: Bench) -> None:
    """Like a matrix of documents and words: a few columns are common and most are rare."""
    shape, per_row = (bench.size(200_000, 2_000_000), 20_000), 25
    random = np.random.default_rng(0)
    columns = (shape[1] * random.random(shape[0] * per_row) ** 3).astype(np.int32)
    offsets = np.arange(0, len(columns) + 1, per_row, dtype=np.int32)
    array = scipy.sparse.csr_array((random.random(len(columns), np.float32), columns, offsets), shape)
    array.sum_duplicates()
    lists = (pa.ListArray.from_arrays(array.indptr, part) for part in (array.indices, array.data))
    table = gpu.from_arrow(bench.t_env, pa.table(list(lists), names=["indices", "entries"]))
    matrix = Matrix.from_sparse_rows(table, index=None, columns=shape[1])
    svds = partial(scipy.sparse.linalg.svds, array, K, return_singular_vectors="vh")
    baselines = {
        f"SciPy, {solver}": partial(svds, tol=tolerance, solver=solver)
        for solver, tolerance in (("arpack", 1e-2), ("propack", 1e-4))  # svds squares ARPACK's tolerance.
    }
    (_, found, _), *expected = bench.beside(
        f"sparse SVD, {array.nnz:,} entries",
        lambda: matrix.svd(K, **bench.options),
        baselines,
        0.8,
        on_gpu=None,
    )
    for _, values, _ in expected:
        np.testing.assert_allclose(found, np.sort(values)[::-1], rtol=1e-2)
