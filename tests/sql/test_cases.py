"""Runs the files in cases/. All statements of a file go into one job."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from pyflink.table.expressions import call, col

import flink_gpu as gpu
from flink_gpu.errors import DataError
from tests.sql.helpers import fresh, query, timed, view

pytestmark = pytest.mark.flink

CASE = re.compile(r"SELECT (\w+)\((.*)\); -- => (.*?)(?: (float|double))?")


def split_arguments(text):
    depth, arguments = 0, [""]
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == "," and depth == 0:
            arguments.append("")
        else:
            arguments[-1] += character
    return arguments


@pytest.mark.parametrize("arguments", ["literals", "columns"])
@pytest.mark.parametrize(
    "file", sorted(Path(__file__).with_name("cases").glob("*.sql")), ids=lambda f: f.stem
)
def test_file(either, file, arguments):
    lines = [line for line in file.read_text().splitlines() if line and not line.startswith("--")]
    cases = [CASE.fullmatch(line).groups() for line in lines]
    columns, calls = [], []
    for number, (function, given, _, _) in enumerate(cases):
        if arguments == "columns":
            named = {f"a{number}_{place}": text for place, text in enumerate(split_arguments(given))}
            columns += [f"{text} AS {name}" for name, text in named.items()]
            given = ", ".join(named)
        calls.append(f"{function}({given}) AS c{number}")
    source = view(either, unused=[0, 0])
    if columns:
        # Persisting keeps the planner from putting the literals back.
        stored = gpu.persist(either.sql_query(f"SELECT {', '.join(columns)} FROM {source}"))
        either.create_temporary_view(source := fresh("arguments"), stored)
    if file.stem == "aggregates":
        source = f"""TUMBLE(TABLE {timed(either, source)}, DESCRIPTOR(at_time), INTERVAL '1' DAY)
            GROUP BY window_start, window_end"""

    result = query(either, f"SELECT {', '.join(calls)} FROM {source}", order_by=None)

    for line, (_, _, answer, element), column in zip(lines, cases, result.columns, strict=True):
        found, expected = column[0].as_py(), json.loads(answer)
        assert (found is None) == (expected is None), line
        assert element is None or str(column.type.value_type) == element, line
        if expected is not None:
            assert np.shape(found) == np.shape(expected), line
            np.testing.assert_allclose(
                found, expected, rtol=1e-7 if element == "float" else 1e-15, err_msg=line
            )


def test_untyped_nulls_and_the_table_api(batch):
    table = batch.sql_query(
        f"SELECT v, VEC_DOT(NULL, v) AS a, VEC_SCALE(v, NULL) AS b FROM {view(batch, v=[[3.0, 4.0]])}"
    )
    result = gpu.to_arrow(table.select(col("a"), col("b"), call("VEC_NORM", col("v")).alias("c")))
    assert result.to_pylist() == [{"a": None, "b": None, "c": 5.0}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("VEC_COSINE(v, ARRAY[1.0])", "VEC_COSINE got vectors of 2 and 1 values"),
        ("VEC_NORM(holed)", "VEC_NORM got a vector with a NULL inside, at position 2"),
        ("VEC_SUM(ragged)", "VEC_SUM got vectors of [12] and [12] values"),
        ("GPU_GRAM(ragged)", "GPU_GRAM got vectors of [12] and [12] values"),
    ],
)
def test_bad_vectors_are_named(batch, text, message):
    source = view(batch, v=[[1.0, 2.0]] * 2, holed=[[1.0, None]] * 2, ragged=[[1.0], [1.0, 2.0]])
    with pytest.raises(DataError, match=message):
        query(batch, f"SELECT {text} AS x FROM {source}", order_by=None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("VEC_DOT(ARRAY['a'], ARRAY[1])", "Argument 1 of VEC_DOT is ARRAY<CHAR.* an array of numbers"),
        ("VEC_SCALE(ARRAY[1], 'a')", "Argument 2 of VEC_SCALE is CHAR.* must be a number"),
        ("VEC_SUM(1)", "Argument 1 of VEC_SUM is INT"),
    ],
)
def test_wrong_types_are_refused_before_a_job(batch, text, message):
    with pytest.raises(Exception, match=message):
        batch.sql_query(f"SELECT {text}")
