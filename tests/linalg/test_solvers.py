import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from flink_gpu.compute.linalg import solvers
from flink_gpu.compute.linalg.row_matrix import RowMatrix
from flink_gpu.errors import DataError, NumericalError
from tests.linalg.helpers import on_ranks, to_numpy, with_spectrum


def solve(ranks, device, matrix, b, **options):
    targets = torch.tensor(b, device=device)
    return to_numpy(on_ranks(ranks, device, matrix, lambda rows: solvers.solve(rows, targets, **options)))


def lstsq(ranks, device, matrix, b, **options):
    def body(rows):
        return solvers.lstsq(rows, RowMatrix.share(torch.tensor(b), rows.layout), **options)

    return to_numpy(on_ranks(ranks, device, matrix, body))


@settings(max_examples=15)
@given(size=st.integers(1, 25), ranks=st.integers(1, 3), sparse=st.booleans())
def test_solve_matches_numpy(device, size, ranks, sparse):
    random = np.random.default_rng(size)
    root = random.standard_normal((2 * size, size))
    matrix, b = root.T @ root, random.standard_normal((size, 3)) * [1, 0, 1e-9]
    x = solve(ranks, device, scipy.sparse.csr_array(matrix) if sparse else matrix, b)
    assert_allclose(x * [1, 1, 1e9], np.linalg.solve(matrix, b) * [1, 1, 1e9], atol=1e-8)


@pytest.mark.parametrize(("name", "ranks"), [("494_bus", 2), ("bcsstk13", 1)])
def test_solve_ill_conditioned_real_systems(device, market, name, ranks):
    matrix = market(name)
    b = matrix @ np.ones((matrix.shape[0], 1))
    x = solve(ranks, device, matrix, b)
    assert np.linalg.norm(matrix @ x - b) <= 1e-10 * np.linalg.norm(b)
    assert_allclose(x, 1, atol=1e-4)


def test_a_singular_system_is_reported_even_if_it_has_solutions(ranks, device, market):
    laplacian = scipy.sparse.csgraph.laplacian(market("karate"))
    consistent = laplacian @ np.arange(34.0)[:, None]
    for b in (consistent, consistent + 1):
        with pytest.raises(NumericalError, match="singular"):
            solve(ranks, device, laplacian, b)


@pytest.mark.parametrize(
    ("matrix", "error", "message"),
    [
        ([[2, 1], [0, 2]], NumericalError, "not symmetric"),
        ([[1, 2], [2, 1]], NumericalError, "indefinite"),
        ([[1, 0], [0, 0]], NumericalError, "holds 0 in row 1"),
        ([[1, 0], [0, np.nan]], DataError, "NaN"),
    ],
)
def test_solve_refuses_other_matrices(ranks, matrix, error, message):
    with pytest.raises(error, match=message):
        solve(ranks, "cpu", np.array(matrix, float), np.ones((2, 1)))


def test_solve_reports_no_convergence(market):
    matrix, b = market("494_bus"), np.ones((494, 1))
    with pytest.raises(NumericalError, match=r"(?s)in 5 iterations.*Raise max_iterations"):
        solve(2, "cpu", matrix, b, max_iterations=5)
    with pytest.raises(NumericalError, match="Rounding allows no better"):
        solve(1, "cpu", matrix, b, tolerance=1e-15)


@settings(max_examples=15)
@given(
    columns=st.integers(1, 10),
    rows=st.integers(1, 40),
    ranks=st.integers(1, 3),
    sparse=st.booleans(),
    ridge=st.sampled_from([0, 0.5]),
)
def test_lstsq_matches_numpy(device, columns, rows, ranks, sparse, ridge):
    random = np.random.default_rng([rows, columns])
    rows += 0 if ridge else columns
    matrix, b = random.standard_normal((rows, columns)), random.standard_normal((rows, 2))
    expected = np.linalg.solve(matrix.T @ matrix + ridge * np.eye(columns), matrix.T @ b)
    x = lstsq(ranks, device, scipy.sparse.csr_array(matrix) if sparse else matrix, b, ridge=ridge)
    assert_allclose(x, expected, atol=1e-8)


def test_dense_lstsq_does_not_square_the_condition_number(device):
    matrix = with_spectrum(400, np.logspace(0, -10, 12))
    assert_allclose(lstsq(2, device, matrix, matrix @ np.ones((12, 1))), 1, atol=1e-4)


@pytest.mark.parametrize("name", ["ash219", "west0067"])
def test_sparse_lstsq_of_real_matrices(device, market, name):
    matrix = market(name)
    b = np.random.default_rng(0).standard_normal((matrix.shape[0], 1))
    assert_allclose(lstsq(2, device, matrix, b), np.linalg.lstsq(matrix.toarray(), b)[0], atol=1e-7)


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dependent_columns_are_reported_and_a_ridge_mends_them(ranks, device, kind, dtype):
    matrix = np.random.default_rng(0).standard_normal((200, 4)).astype(dtype)
    matrix[:, 3] = matrix[:, 0] + matrix[:, 1] / 3
    b = np.ones((200, 1))
    for singular in (matrix, matrix[:3], matrix * np.array([1, 1, 1, 0], dtype)):
        with pytest.raises(NumericalError, match=r"(?s)singular.*ridge="):
            lstsq(ranks, device, kind(singular), b[: len(singular)])
    wide = matrix.astype(float)
    expected = np.linalg.solve(wide.T @ wide + np.eye(4), wide.T @ b)
    assert_allclose(lstsq(ranks, device, kind(matrix), b, ridge=1), expected, atol=1e-9)
