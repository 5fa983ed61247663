"""Spreads a matrix over ranks in awkward ways."""

import numpy as np
import pyarrow as pa
import scipy.sparse
import torch

from flink_gpu.compute.linalg.evaluate import whole
from flink_gpu.compute.linalg.row_matrix import RowLayout, RowMatrix
from flink_gpu.compute.linalg.sparse import Csr
from tests.support.ranks import run_ranks


def share_of(group, count, seed=0):
    """This rank's rows: shuffled, of unequal number, and none at all on the second of three ranks."""
    order = np.random.default_rng(seed).permutation(count)
    cuts = {1: [], 2: [count // 3], 3: [count // 2, count // 2]}[group.size]
    return np.split(order, cuts)[group.rank]


def spread(group, device, matrix, seed=0, index=None):
    own = share_of(group, matrix.shape[0], seed)
    sparse = scipy.sparse.issparse(matrix)
    rows = Csr.from_scipy(scipy.sparse.csr_array(matrix)[own]) if sparse else torch.from_numpy(matrix[own])
    rows = rows.to(torch.device(device))
    blocks = [rows[:0], rows[: len(own) // 4], rows[len(own) // 4 :]]
    labels = own if index is None else np.asarray(index)[own]
    layout = RowLayout(group, torch.device(device), len(own), lambda: pa.array(labels))
    return RowMatrix(layout, matrix.shape[1], rows.dtype, sparse, lambda: blocks)


def to_numpy(value):
    value = whole(value)
    return value.scipy.toarray() if isinstance(value, Csr) else value.cpu().numpy()


def on_ranks(size, device, matrix, function):
    """Call `function` on the matrix's rows on every rank, and return the first rank's result."""
    return run_ranks(size, lambda group: function(spread(group, device, matrix)))[0]


def with_spectrum(rows, values, seed=0):
    """A matrix with the given singular values."""
    random = np.random.default_rng(seed)
    left, _ = np.linalg.qr(random.standard_normal((rows, len(values))))
    right, _ = np.linalg.qr(random.standard_normal((len(values), len(values))))
    return (left * values) @ right
