"""Exact batches, bad rows, nested arrays and pandas, on real workers."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flink_gpu.errors import DataError, FunctionError
from flink_gpu.runtime.batches import ColumnBatch
from flink_gpu.runtime.casting import to_arrow_array
from flink_gpu.runtime.types import schema_of, sql_type_of
from flink_gpu.worker.cutting import ExactBatches
from tests.support.sessions import VECTORS, apply, open_session, persist_to, read_all, stage

LENIENT = {"on_error": "null", "error_column": "error"}


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=9), max_size=9), st.integers(1, 5))
def test_batches_are_cut_to_the_size_whatever_arrives(arrivals, size):
    cutter, numbers, pieces, sent = (
        ExactBatches(stage(len, ["x"], {}), size),
        iter(range(99)),
        [],
        [],
    )
    for present in arrivals:
        rows = pa.record_batch(
            {"x": pa.array([next(numbers) if each else None for each in present], pa.int8())}
        )
        sent += rows["x"].to_pylist()
        pieces += cutter.add(ColumnBatch.from_arrow(schema_of(rows.schema), rows))
    values = [piece.columns["x"].arrow() for piece in [*pieces, *cutter.release(is_end=True)]]
    assert [value for part in values for value in part.to_pylist()] == sent
    assert {len(part) - part.null_count for part in values[: len(pieces)]} <= {0, size}


def test_fused_stages_each_get_their_size_across_blocks(tmp_path, device):
    manifest = persist_to(tmp_path, pa.record_batch({"x": np.arange(1000)}), blocks=7)
    stages = [
        stage(lambda x: x * 0 + len(x), ["x"], {f"n{size}": "INT"}, batch_size=size) for size in (300, 64)
    ]
    with open_session(manifest, stages, device=device) as session:
        rows = read_all(session).to_pydict()
    assert rows == {"x": list(range(1000)), "n300": [300] * 900 + [100] * 100, "n64": [64] * 960 + [40] * 40}


def test_bad_rows_get_null_and_their_error_though_the_function_changes_its_input(device):
    def halve(x):
        x *= 2
        if (x == 14).any():
            raise KeyError("seven")
        return x / 4

    values = [0, 7, 2, None, 3, 4, 7, 6]
    result = apply(
        {"x": values}, stage(halve, ["x"], {"x": "INT", "error": "STRING"}, **LENIENT), device=device
    )
    assert result["x"].to_pylist() == [0, None, 1, None, None, 2, None, 3]
    errors = result["error"].to_pylist()
    assert [position for position, error in enumerate(errors) if error] == [1, 4, 6]
    assert errors[1] == "fn raised KeyError: 'seven'" and "the value 1.5" in errors[4]


def test_a_first_vector_of_the_wrong_length_does_not_condemn_the_rest():
    total = stage(lambda v: v.sum(axis=1), ["v"], {"y": "FLOAT", "error": "STRING"}, **LENIENT)
    rows = apply({"v": pa.array([[9], [1, 2], [3, None], [5, 6]], VECTORS)}, total).to_pydict()
    assert rows["y"] == [None, 3, None, 11]
    assert "vector of 1 values" in rows["error"][0] and "NULL inside" in rows["error"][2]


@pytest.mark.gpu
def test_a_function_for_the_cpu_alone_has_no_bad_rows_on_a_gpu():
    summed = stage(lambda v: np.asarray(v).sum(axis=1), ["v"], {"y": "FLOAT"}, on_error="null")
    assert apply({"v": pa.array([[1, 2]] * 5, VECTORS)}, summed, device="auto")["y"].to_pylist() == [3] * 5


def test_a_wrong_row_count_is_never_a_bad_row():
    with pytest.raises(DataError, match="returned 1 rows"):
        apply({"x": [1, 2]}, stage(lambda x: x[:1], ["x"], {"y": "INT"}, on_error="null"))


def test_an_error_names_the_first_bad_row_of_all_batches():
    parse = stage(lambda texts: list(map(int, texts)), ["text"], {"n": "INT"})
    with pytest.raises(FunctionError, match=r"\n.* row 1,234 of subtask 0: text = 'x'\.\nTraceback"):
        apply({"text": [None] + ["1"] * 1233 + ["x", "y"] * 9}, parse, options={"gpu.batch.max-rows": "500"})


def test_nested_arrays_of_one_shape_are_one_array_and_others_are_lists(device):
    images = np.arange(24, dtype=np.int16).reshape(2, 3, 2, 2)
    nested = "ARRAY<ARRAY<ARRAY<INT>>>"
    flipped = stage(lambda x: x.flip(1), ["x"], {"y": nested}, library="torch")
    assert apply({"x": [None, *images.tolist()]}, flipped, device=device)["y"].to_pylist() == [
        None,
        *images[:, ::-1].tolist(),
    ]
    shown = stage(lambda x: list(map(repr, x)), ["x"], {"y": "STRING"})
    assert apply({"x": [[[1], [2, 3]]]}, shown)["y"].to_pylist() == ["[[1], [2, 3]]"]


def test_arrows_tensors_become_nested_arrays_in_their_logical_order():
    images = np.arange(72, dtype=np.float32).reshape(3, 2, 3, 4)
    for array in (images, images.transpose(0, 2, 1, 3)):
        tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(array).take(pa.array([0, 2, None, 1]))[1:]
        type_ = sql_type_of(tensors.type)
        assert type_.text == "ARRAY<ARRAY<ARRAY<FLOAT>>>"
        assert to_arrow_array(tensors, type_, "x").to_pylist() == [array[2].tolist(), None, array[1].tolist()]


def test_pandas_gets_exact_series_and_its_results_are_read_by_index():
    def describe(big, name, v):
        assert (big.name, str(big.dtype)) == ("big", "int64")
        frame = pd.DataFrame({"same": big, "known": name.map({"b": "yes"}), "twice": v * 2})
        return frame.sort_values("same")

    columns = {"big": [2**53 + 1, None, 1], "name": ["a", "b", "b"], "v": pa.array([[1], [2], [3]], VECTORS)}
    outputs = {"same": "BIGINT", "known": "STRING", "twice": "ARRAY<FLOAT>"}
    rows = apply(columns, stage(describe, list(columns), outputs, library="pandas")).select(list(outputs))
    assert rows.to_pydict() == {
        "same": [2**53 + 1, None, 1],
        "known": [None, None, "yes"],
        "twice": [[2], None, [6]],
    }
