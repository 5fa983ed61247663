import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flink_gpu.compute.linalg import expression as ex
from flink_gpu.compute.linalg.evaluate import Evaluator
from flink_gpu.compute.linalg.optimizer import explain, optimize
from flink_gpu.errors import DataError, FunctionError, UsageError
from tests.linalg.helpers import spread, to_numpy
from tests.support.ranks import run_ranks

T = ex.transpose


def source(name, shape=(None, None), sparse=False, dtype="float64"):
    return ex.source(ex.MatrixSource(name, "entries" if sparse else "rows", ("vector",)), shape, dtype)


def evaluate(ranks, device, root, matrices, indices=None):
    """Each matrix is dealt to the ranks in an order of its own."""

    def body(group):
        sources = {
            name: spread(group, device, matrix, seed, (indices or {}).get(name))
            for seed, (name, matrix) in enumerate(matrices.items())
        }
        plan = optimize(ex.bind(root, {name: rows.shape for name, rows in sources.items()}))
        value = Evaluator(group, torch.device(device), sources).value(plan.node)
        assert getattr(value, "sparse", not hasattr(value, "is_cuda")) == root.sparse
        return to_numpy(value).T if plan.transposed else to_numpy(value)

    return run_ranks(ranks, body)[-1]


def random_expression(random, shape, depth, matrices):
    """Return a node of that shape, and its value by NumPy."""

    def operand(shape):
        return random_expression(random, shape, depth - 1, matrices)

    kind = random.choice(["transpose", "product", "gram", "elementwise", "reduce"]) if depth else "leaf"
    if kind == "transpose":
        node, value = random_expression(random, shape[::-1], depth - random.integers(2), matrices)
        return T(node), value.T
    if kind == "gram" and shape[0] == shape[1]:
        node, value = operand((5, shape[0]))
        return ex.product(T(node), node), value.T @ value
    if kind in ("product", "gram"):
        inner = int(random.choice([1, 4, 7]))
        (left, a), (right, b) = operand((shape[0], inner)), operand((inner, shape[1]))
        return ex.product(left, right), a @ b
    if kind == "reduce" and 1 in shape:
        axis, how = shape.index(1), random.choice(["sum", "mean", "norm"])
        node, value = operand((shape[0], 4) if axis else (4, shape[1]))
        function = {"sum": np.sum, "mean": np.mean, "norm": np.linalg.norm}[how]
        return ex.reduce(node, how, axis), function(value, axis=axis, keepdims=True)
    if kind != "leaf":
        sides = [operand(shape), operand(tuple(size if random.random() < 0.7 else 1 for size in shape))]
        (left, a), (right, b) = sides[:: random.choice([1, -1])]
        if a.shape != b.shape and (left.sparse or right.sparse):
            return sides[0] if sides[1][0].sparse else (ex.elementwise("*", left, right), a * b)
        symbol = random.choice(["+", "-", "*"])
        return ex.elementwise(symbol, left, right), {"+": a + b, "-": a - b, "*": a * b}[symbol]
    sparse = random.random() < 0.4
    value = random.standard_normal(shape) * (random.random(shape) < (0.5 if sparse else 1))
    stored = scipy.sparse.csr_array(value) if sparse else value
    if random.random() < 0.25:
        return ex.constant(stored, "float64"), value
    name = f"m{len(matrices)}"
    matrices[name] = stored
    return source(name, shape, sparse), value


@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6), shape=st.tuples(*[st.sampled_from([1, 4, 7])] * 2), depth=st.integers(1, 3)
)
def test_random_expressions_match_numpy(ranks, device, seed, shape, depth):
    matrices = {}
    root, expected = random_expression(np.random.default_rng(seed), shape, depth, matrices)
    np.testing.assert_allclose(evaluate(ranks, device, root, matrices), expected, atol=1e-10)


@pytest.mark.parametrize("name", ["ash219", "lp_afiro", "cryg2500", "n3c4-b4", "toy_skew", "zenios"])
def test_sparse_products_of_real_matrices(device, market, name):
    matrix, a = market(name), source("a", sparse=True)
    x = np.random.default_rng(0).standard_normal((matrix.shape[0], 2))
    gram_sums = ex.reduce(ex.product(T(a), a), "sum", 1)
    root = ex.elementwise("+", ex.product(T(a), ex.constant(x, "float64")), gram_sums)
    expected = matrix.T @ x + (matrix.T @ matrix).sum(axis=1)[:, None]
    np.testing.assert_allclose(evaluate(2, device, root, {"a": matrix}), expected, atol=1e-6)


def operations(root):
    plan = optimize(root)
    return [node.op for node in ex.walk(plan.node) if node.op not in ("source", "constant")], plan.transposed


def test_transposes_are_rewritten_away():
    a, b, x = source("a"), source("b"), ex.constant(np.ones((5, 1)), "float64")
    assert operations(ex.product(T(a), a)) == (["gram"], False)
    assert operations(ex.product(T(a), T(T(b)))) == (["cross"], False)
    assert operations(ex.product(a, T(b))) == (["outer"], False)
    assert operations(ex.product(T(a), x)) == (["cross"], False)
    assert operations(T(T(a))) == ([], False)
    assert operations(ex.product(T(a), T(b))) == (["product"], True)
    assert operations(ex.elementwise("+", T(a), T(b))) == (["elementwise"], True)
    assert operations(ex.product(ex.product(T(a), a), x)) == (["product", "cross"], False)


def test_explain_shows_the_rewrite_and_the_one_transpose_that_moves_data():
    a = source("a", (1000, 3))
    assert explain(optimize(ex.product(T(a), a))) == (
        "gram A.T @ A: one pass over A, summed over workers [3 x 3, dense float64, whole on each worker]\n"
        "  table of rows (vector) [1,000 x 3, dense float64, by rows]"
    )
    assert "columns are exchanged" in explain(optimize(ex.elementwise("+", source("b"), T(source("c")))))


def test_a_mismatch_is_reported_as_soon_as_shapes_are_known():
    weights = ex.constant(np.ones((4, 2)), "float64")
    with pytest.raises(UsageError, match="left has 2 columns and the right 4 rows"):
        ex.product(ex.product(source("a"), weights), weights)
    with pytest.raises(UsageError, match="9 x 3 matrix by a 4 x 2"):
        ex.bind(ex.product(source("a"), weights), {"a": (9, 3)})
    narrowed = ex.map_blocks(source("a"), lambda block: block[:, :3], "torch", False, None)
    with pytest.raises(UsageError, match="9 x 3 matrix by a 4 x 2"):
        evaluate(1, "cpu", ex.product(narrowed, weights), {"a": np.ones((9, 4))})


def test_sparse_is_never_made_dense(device):
    a = source("a", sparse=True)
    for other in (ex.constant(1, "float64"), ex.reduce(a, "mean", 0), ex.reduce(a, "sum", 1)):
        with pytest.raises(UsageError, match="would make it dense"):
            ex.elementwise("-", a, other)
    with pytest.raises(UsageError, match="divide by a sparse"):
        ex.elementwise("/", source("b"), a)
    # Dense, this would take 320 GB.
    huge = scipy.sparse.diags_array(np.arange(1.0, 200_001), format="csr")
    unit = ex.elementwise("/", a, ex.reduce(a, "norm", 1))
    root = ex.reduce(ex.elementwise("+", ex.product(T(unit), unit), ex.product(unit, T(unit))), "sum", 0)
    assert (evaluate(2, device, root, {"a": huge}) == 2).all()


def test_rows_align_by_string_index_and_a_missing_one_is_named(ranks, device):
    matrices = {"a": np.array([[1.0], [2], [3]]), "b": np.array([[30.0], [10], [20]])}
    root = ex.elementwise("+", source("a"), source("b"))
    total = evaluate(ranks, device, root, matrices, {"a": ["x", "y", "z"], "b": ["z", "x", "y"]})
    assert total.tolist() == [[11], [22], [33]]
    with pytest.raises(DataError, match="only one has a row 7"):
        evaluate(ranks, device, root, matrices, {"a": [0, 1, 7]})
    with pytest.raises(DataError, match="Two rows have the index 1"):
        evaluate(ranks, device, root, matrices, {"a": [0, 1, 1]})


def test_long_chains_and_shared_results(device):
    root = source("a", dtype="float32")
    for _ in range(300):
        root = ex.elementwise("+", root, ex.constant(1, "float32"))
    for _ in range(40):
        root = ex.elementwise("+", root, root)
    result = evaluate(1, device, root, {"a": np.zeros((4, 2), np.float32)})
    assert result.dtype == np.float32
    assert (result == 300 * 2.0**40).all()


def test_map_blocks_gets_a_copy(ranks, device):
    def doubled_in_place(block):
        block *= 2
        return block

    matrix = np.arange(12.0).reshape(6, 2)
    for stored in (matrix, scipy.sparse.csr_array(matrix)):
        a = source("a", sparse=stored is not matrix)
        root = ex.elementwise("-", ex.map_blocks(a, doubled_in_place, "torch", a.sparse, None), a)
        np.testing.assert_array_equal(evaluate(ranks, device, root, {"a": stored}), matrix)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda block: 1 / 0, FunctionError, "raised ZeroDivisionError"),
        (lambda block: block[1:], DataError, "one row for each row"),
        (lambda block: None, DataError, "returned a NoneType"),
        (lambda block: block @ block.T, DataError, "one number of columns"),
        (scipy.sparse.csr_array, DataError, "Pass sparse=True"),
    ],
)
def test_map_blocks_faults(function, error, message):
    with pytest.raises(error, match=message):
        evaluate(1, "cpu", ex.map_blocks(source("a"), function, "array", False, None), {"a": np.ones((8, 2))})
