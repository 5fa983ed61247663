import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from flink_gpu.compute.linalg.sparse import Csr
from flink_gpu.kernels import host, thin_products

SHAPES = {
    "rows": st.sampled_from([1, 7, 9, 1030]),
    "inner": st.integers(1, 40),
    "dtype": st.sampled_from([np.float32, np.float64]),
}


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    module, reason = host.load("thin_products.c")
    if module is None:
        pytest.skip(reason)
    monkeypatch.setattr(thin_products, "FEWEST_DENSE_VALUES", 1)
    monkeypatch.setattr(thin_products, "FEWEST_ENTRIES", 0)


def normal(dtype, *shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def assert_product(found, left, right):
    expected = left.astype(np.float64) @ right.astype(np.float64)
    assert found.is_contiguous() and found.numpy().dtype == right.dtype
    np.testing.assert_allclose(found, expected, rtol=0, atol=2000 * np.finfo(right.dtype).eps)


@given(**SHAPES, eighths=st.integers(2, 8))
def test_dense_products_match_numpy(rows, inner, dtype, eighths):
    width = eighths * 8 // np.dtype(dtype).itemsize
    tall, thin = normal(dtype, rows, inner), normal(dtype, width, inner).T
    tall[0, 0] = np.inf
    assert_product(thin_products.dense_times(torch.from_numpy(tall), torch.from_numpy(thin)), tall, thin)


@given(**SHAPES, sixteenths=st.integers(2, 16), transposed=st.booleans())
def test_sparse_products_match_numpy(rows, inner, dtype, sixteenths, transposed):
    dense = normal(dtype, rows, inner).clip(min=0.5) - dtype(0.5)
    matrix = Csr.from_scipy(scipy.sparse.csr_array(dense))
    thin = normal(dtype, rows if transposed else inner, sixteenths * 8 // np.dtype(dtype).itemsize)
    parts = (matrix.offsets, matrix.indices, matrix.values, inner, torch.from_numpy(thin))
    found = thin_products.sparse_times(*parts, transposed=transposed)
    assert_product(found, dense.T if transposed else dense, thin)


def test_other_shapes_are_left_to_the_libraries():
    tall = torch.ones(16, 4)
    for left, right in [(tall, tall.new_ones(4, 17)), (tall.T, tall), (tall, tall.new_ones(5, 2))]:
        assert thin_products.dense_times(left, right) is None
