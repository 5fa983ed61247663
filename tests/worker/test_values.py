"""The rules for what a function is given and what it may return."""

import collections

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flink_gpu as gpu
from flink_gpu.runtime.batches import ColumnBatch
from flink_gpu.runtime.types import schema_of
from flink_gpu.worker import codec
from tests.support.sessions import VECTORS, apply, open_session, stage
from tests.support.values import every_type

DOUBLED = stage(lambda v: v * 2, ["v"], {"out": "ARRAY<FLOAT>"})


def vectors(rows):
    return {"v": pa.array(rows, VECTORS)}


@given(start=st.integers(0, 20), length=st.integers(0, 20))
def test_any_slice_of_every_type_survives_a_slot(start, length):
    rows = every_type().to_batches()[0].slice(start, length)
    schema = schema_of(rows.schema)
    encoding = codec.Encoding.of(ColumnBatch.from_arrow(schema, rows))
    memory = np.full(encoding.size, 0xAB, np.uint8)
    decoded = codec.decode(schema, encoding.write(memory), memory).copy_to_arrow()
    decoded.validate(full=True)
    assert decoded.equals(rows)


@pytest.mark.parametrize("library", ["array", "torch"])
def test_columns_arrive_in_the_librarys_form(device, library):
    def describe(v, n, s, d):
        forms = [f"{type(x).__module__}:{tuple(x.shape)}:{str(x.dtype).split('.')[-1]}" for x in (v, n, d)]
        return [" ".join([*forms, repr(s)])] * len(s)

    columns = vectors([[1, 2, 3]] * 2) | {
        "n": pa.array([1, 2], pa.int16()),
        "s": ["a", "b"],
        "d": pa.array([1, 2], pa.decimal128(5, 1)),
    }
    out = apply(columns, stage(describe, list(columns), {"out": "STRING"}, library=library), device=device)
    module = "torch" if library == "torch" else "cupy" if device == "cuda" else "numpy"
    assert (
        out["out"][0].as_py()
        == f"{module}:(2, 3):float32 {module}:(2,):int16 {module}:(2,):float64 ['a', 'b']"
    )


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=40))
def test_rows_with_a_null_input_are_hidden_and_get_nulls(missing):
    # A hidden row's other inputs must not matter, even where they are ragged.
    v = [None if no_v else [i] * (5 if no_k else 2) for i, (no_v, no_k) in enumerate(missing)]
    k = [None if no_k else 3 for _, no_k in missing]
    scaled = stage(lambda v, k: (v * k[:, None], k + 1), ["v", "k"], {"a": "ARRAY<FLOAT>", "b": "INT"})
    out = apply(vectors(v) | {"k": pa.array(k, pa.int32())}, scaled, options={"gpu.batch.max-rows": "4"})
    assert out["a"].to_pylist() == [None if any(gone) else [3 * i] * 2 for i, gone in enumerate(missing)]
    assert out["b"].to_pylist() == [None if any(gone) else 4 for gone in missing]
    assert out["v"].to_pylist() == v


def test_nan_stays_nan(device):
    out = apply(
        vectors([[np.nan, 1]]), DOUBLED, stage(lambda v: v[:, 0], ["out"], {"x": "DOUBLE"}), device=device
    )
    np.testing.assert_array_equal(out["out"].to_pylist(), [[np.nan, 2]])
    assert np.isnan(out["x"][0].as_py())


@pytest.mark.parametrize("most_rows", ["100", "1"])
def test_lengths_that_would_reshape_are_an_error(most_rows):
    rows = vectors([None, [1, 2], [1, 2, 3, 4], [1, 2, 3]])
    with pytest.raises(gpu.DataError, match=r"'v' holds a vector of 4 values after vectors of 2 \(row 2 of"):
        apply(rows, DOUBLED, options={"gpu.batch.max-rows": most_rows})


def test_a_null_inside_a_vector_is_an_error():
    with pytest.raises(gpu.DataError, match=r"'v' holds a vector with a NULL inside \(row 1 of"):
        apply(vectors([[1, 2], [3, None]]), DOUBLED)


@pytest.mark.parametrize(
    ("fn", "declared", "expected"),
    [
        (lambda n: n / 3, "FLOAT", [np.float32(1 / 3), np.float32(2 / 3)]),
        (lambda n: n > 1, "BOOLEAN", [False, True]),
        (lambda n: n[::-1], "BIGINT", [2, 1]),
        (lambda n: np.stack([n, 2 * n]).T, "ARRAY<INT>", [[1, 2], [2, 4]]),
        (lambda n: np.zeros((2, 0)), "ARRAY<DOUBLE>", [[], []]),
        (lambda n: {"out": pa.chunked_array([[1], [None]])}, "SMALLINT", [1, None]),
        (lambda n: [{"x": 1}, None], "ROW<x INT>", [{"x": 1}, None]),
        (lambda n: {"y": n, "x": -n}, "ROW<x INT, y INT>", [{"x": -1, "y": 1}, {"x": -2, "y": 2}]),
    ],
)
def test_results_convert_to_the_declared_type(fn, declared, expected):
    assert apply({"n": [1, 2]}, stage(fn, ["n"], {"out": declared}))["out"].to_pylist() == expected


def test_outputs_with_names_are_matched_by_them():
    def swapped(n):
        return collections.namedtuple("Result", "b a")(b=n, a=-n)

    out = apply({"n": [1]}, stage(swapped, ["n"], {"a": "INT", "b": "INT"}))
    assert out.to_pylist() == [{"n": 1, "a": -1, "b": 1}]


@pytest.mark.parametrize(
    ("fn", "declared", "message"),
    [
        (lambda n: n[:1], "BIGINT", "returned 1 rows for column 'out' where 2"),
        (lambda n: n, "ARRAY<FLOAT>", r"shape \(rows, length\), but got shape \(2,\)"),
        (lambda n: n[:, None], "FLOAT", r"shape \(rows,\), but got shape \(2, 1\)"),
        (lambda n: n.sum(), "BIGINT", "one value for each row"),
        (lambda n: n * 100, "TINYINT", "what it got: the value 200"),
        (lambda n: n / 2, "INT", "what it got: the value 0.5"),
        (lambda n: n * np.nan, "BIGINT", "what it got: the value nan"),
        (lambda n: np.array([2**63, 1], np.uint64), "BIGINT", "what it got: the value 9223372036854775808"),
        (lambda n: [1.5, 2], "INT", "1.5"),
        (lambda n: [300, 1], "TINYINT", "300"),
        (lambda n: n * 1j, "DOUBLE", "complex"),
        (lambda n: [[None], [1]], "ARRAY<INT NOT NULL>", "NOT NULL"),
        (lambda n: None, "INT", "returned None"),
        (lambda n: (n, n), "INT", "returned 2 results"),
        (lambda n: {"other": n}, "INT", r"the columns \['other'\]"),
    ],
)
def test_a_result_that_would_lose_something_is_an_error(fn, declared, message):
    with pytest.raises(gpu.DataError, match=message):
        apply({"n": [1, 2]}, stage(fn, ["n"], {"out": declared}))


def test_an_error_has_the_cause_first_and_then_only_the_users_frames():
    def careless(v):
        return {}["weights"]

    with pytest.raises(gpu.FunctionError) as raised:
        apply(vectors([[1]]), stage(careless, ["v"], {"out": "INT"}))
    lines = str(raised.value).splitlines()
    assert lines[0] == "fn raised KeyError: 'weights'"
    assert [line.split(", in ")[-1] for line in lines if line.startswith("  File")] == ["careless"]


def test_a_torch_module_runs_in_evaluation_mode_with_constants_on_its_device(device):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout(0.9))
    x, w = np.random.default_rng(0).random((2, 5, 3), np.float32)
    out = apply(
        vectors(list(x)),
        stage(model, ["v"], {"y": "ARRAY<FLOAT>"}, library="torch"),
        stage(lambda v, w: (v @ w.T).bfloat16(), ["v"], {"z": "ARRAY<DOUBLE>"}, {"w": w}, library="torch"),
        device=device,
    )
    np.testing.assert_allclose(out["y"].to_pylist(), model[0](torch.tensor(x)).detach(), atol=1e-5)
    np.testing.assert_allclose(out["z"].to_pylist(), x @ w.T, rtol=1e-2)


def test_a_function_may_change_or_keep_its_input():
    kept = []

    def previous(v):
        v *= 2
        kept.append(v)
        return kept[0]

    out = apply(
        vectors([[1], [2], [3]]),
        stage(previous, ["v"], {"out": "ARRAY<FLOAT>"}),
        options={"gpu.batch.max-rows": "1"},
    )
    assert out.to_pydict() == {"v": [[1], [2], [3]], "out": [[2]] * 3}


def test_an_input_that_is_given_without_a_copy_may_still_be_changed_and_kept():
    kept, constant = [], np.ones((1, 1), np.float32)

    def first_seen(v):
        v *= 2
        kept.append(v[:])
        return kept[0] + 0

    def add_in_place(v, w):
        v += w
        return v

    stages = [
        stage(first_seen, ["v"], {"v": "ARRAY<FLOAT>"}),
        stage(lambda v: constant, ["v"], {"w": "ARRAY<FLOAT>"}),
        stage(add_in_place, ["w", "v"], {"w": "ARRAY<FLOAT>"}),
        stage(add_in_place, ["v", "w"], {"v": "ARRAY<FLOAT>"}),
    ]
    out = apply(vectors([[1], [20], [300]]), *stages, options={"gpu.batch.max-rows": "1"})
    assert out.to_pydict() == {"v": [[5]] * 3, "w": [[3]] * 3}


def test_a_generator_changes_the_row_count():
    def repeat(n):
        for value in n:
            yield {"out": np.full(value, value)}

    out = apply({"n": [2, None, 0, 3]}, stage(repeat, ["n"], {"out": "INT"}, shape="flat"))
    assert out.to_pydict() == {"out": [2, 2, 3, 3, 3]}


def test_an_expanding_stage_keeps_a_hidden_row_in_its_place():
    def twice(n):
        return np.repeat(np.arange(len(n)), 2), np.repeat(n, 2) + np.tile([0, 1], len(n))

    out = apply(
        {"n": [None, 10, None, 20], "s": list("abcd")}, stage(twice, ["n"], {"out": "INT"}, shape="expand")
    )
    assert out["s"].to_pylist() == list("abbcdd")
    assert out["out"].to_pylist() == [None, 10, 11, None, 20, 21]


def test_results_larger_than_a_slot_are_split_and_a_huge_row_travels_alone():
    def widen(n):
        return [np.arange(size, dtype=np.float32) for size in n], [str(size) for size in n]

    sizes = [100, 3, 50_000, 700, 0, 900, 800]
    batch = pa.record_batch({"n": sizes})
    wide = stage(widen, ["n"], {"v": "ARRAY<FLOAT>", "s": "STRING"})
    with open_session(batch.schema, [wide], {"gpu.batch.size": "2 kb"}) as session:
        out = session.call(batch)
    assert out["v"].num_chunks > 2
    assert out["v"].to_pylist() == [list(range(size)) for size in sizes]
    assert out["s"].to_pylist() == list(map(str, sizes))
