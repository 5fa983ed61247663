import datetime
import decimal
import json

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flink_gpu.errors import DataError, UsageError
from flink_gpu.formats.delimited import scan_csv
from flink_gpu.formats.json_lines import scan_json


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(path, **options):
    return scan_json(path, **options).to_arrow().to_pylist()


def or_null(values):
    return st.none() | values


NUMBERS = or_null(st.floats(allow_nan=False))
ROWS = st.fixed_dictionaries(
    {
        "id": or_null(st.integers(-(2**63), 2**63 - 1)),
        "text": or_null(st.text() | st.just("2024-01-05")),
        "vector": or_null(st.lists(NUMBERS, max_size=3)),
        "more": or_null(
            st.lists(or_null(st.fixed_dictionaries({"flag": or_null(st.booleans())})), max_size=2)
        ),
    }
)


@given(st.lists(ROWS, min_size=1, max_size=6), st.sampled_from([20, 1 << 20]))
def test_reads_what_the_json_module_writes(write, rows, split_bytes):
    assert read(write(lines(rows)), split_bytes=split_bytes) == rows


def test_reads_what_pandas_writes(write):
    frame = pd.DataFrame({"hash": [2**64 - 1, 1], "x": [0.5, None], "path": ["a/b", "é"]})
    assert read(write(frame.to_json(orient="records", lines=True), "t.jsonl.gz", "utf-16")) == [
        {"hash": decimal.Decimal(2**64 - 1), "x": 0.5, "path": "a/b"},
        {"hash": 1, "x": None, "path": "é"},
    ]


def test_fields_may_be_absent_and_keys_are_columns(write, tmp_path):
    write('\n{"a": 1}\r\n\r\n{"b": {"c": 1}, "a": 0.5}', "in/day=1/0.json")
    write('{"b": {"d": "x"}}\n', "in/day=2/0.json")
    assert read(tmp_path / "in") == [
        {"a": 1, "b": None, "day": 1},
        {"a": 0.5, "b": {"c": 1, "d": None}, "day": 1},
        {"a": None, "b": {"c": None, "d": "x"}, "day": 2},
    ]
    assert read(tmp_path / "in", columns=["day"]) == [{"day": 1}, {"day": 1}, {"day": 2}]


def test_declared_types_and_chosen_columns(write):
    path = write(lines([{"day": "2024-01-05", "v": [0.5], "odd": 1}, {"v": [1], "odd": "x"}]))
    table = scan_json(path, columns=["v", "day"], types={"day": "DATE", "v": "ARRAY<FLOAT>"}).to_arrow()
    assert table.schema.types == [pa.list_(pa.float32()), pa.date32()]
    assert table.to_pydict() == {"v": [[0.5], [1]], "day": [datetime.date(2024, 1, 5), None]}
    with pytest.raises(DataError, match=r"line 2: 'odd' holds \"x\" after values of another type.*columns="):
        scan_json(path)
    with pytest.raises(DataError, match=r"line 1: .*FLOAT"):
        read(write('{"v": [1e300]}\n'), types={"v": "ARRAY<FLOAT>"})


@pytest.mark.parametrize(
    ("late", "message"),
    [
        ('{"x": 9007199254740993}', "would round 9007199254740993"),
        ('{"x": "text"}', "changed from number to string"),
        ('{"new": 1}', "'new' is or holds a field that the first rows lack"),
        ('{"o": {"new": 1}}', "'o' is or holds a field"),
        ("null", "one object"),
        ('{"x": 1} {"x": 2}', "one object"),
        ('{"x": ', "cannot be read"),
    ],
)
def test_a_late_line_that_does_not_fit_is_named(write, late, message):
    path = write('{"x": 0.5, "o": {"k": 1}}\n' * 500 + late + '\n{"x": 1}\n')
    with pytest.raises(DataError, match=f"line 501: .*{message}"):
        read(path, infer_bytes=100, split_bytes=3000)


def test_other_shapes_and_other_readers_are_pointed_out(write):
    with pytest.raises(DataError, match=r"line 1: .*lines=True"):
        scan_json(write('[{"a": 1}, {"a": 2}]'))
    with pytest.raises(DataError, match="no field of the name"):
        scan_json(write(r'{"\ud83d": 1}'))
    with pytest.raises(UsageError, match="read_json"):
        scan_csv(write('{"a": 1, "b": 2}\n'))


@pytest.mark.parametrize("field", ['"": 1', '"o": {" ": 1}'])
def test_a_name_that_flink_cannot_take_is_pointed_out(write, field):
    path = write(f'{{"x": 1, {field}}}\n')
    with pytest.raises(DataError, match=r"line 1: .*no field of the name.*columns="):
        scan_json(path)
    assert read(path, columns=["x"]) == [{"x": 1}]
