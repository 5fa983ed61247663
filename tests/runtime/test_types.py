import pyarrow as pa
import pytest

import flink_gpu as gpu
from flink_gpu.runtime.casting import to_arrow_array
from flink_gpu.runtime.types import parse_type, sql_type_of
from tests.support.values import every_type


@pytest.mark.parametrize(
    ("text", "arrow"),
    [
        ("varchar(10) not null", pa.string()),
        ("DOUBLE PRECISION ARRAY", pa.list_(pa.float64())),
        ("NUMERIC(5)", pa.decimal128(5, 0)),
        ("TIMESTAMP(9) WITH LOCAL TIME ZONE", pa.timestamp("ns", "UTC")),
        ("TIMESTAMP", pa.timestamp("us")),
        ("INTERVAL DAY(2) TO SECOND(3)", pa.duration("ms")),
        ("MULTISET<STRING NOT NULL>", pa.map_(pa.string(), pa.int32())),
        ("ROW(`a>b` INT 'it''s, fine', c BYTES)", pa.struct([("a>b", pa.int32()), ("c", pa.binary())])),
        ("STRUCTURED<'my.Point', `x` INT>", pa.struct([("x", pa.int32())])),
        ("RAW('java.lang.Object', 'AEd==')", pa.binary()),
    ],
)
def test_flinks_spellings(text, arrow):
    assert parse_type(text).arrow == arrow


@pytest.mark.parametrize("text", ["", "float32", "ARRAY<FLOAT", "INT INT", "DECIMAL(40)", "ARRAY<" * 999])
def test_a_wrong_type_is_refused(text):
    with pytest.raises(gpu.UsageError, match="is not a Flink SQL type"):
        parse_type(text)


def test_every_type_maps_to_itself():
    for field in every_type().schema:
        assert sql_type_of(field.type).arrow == field.type


@pytest.mark.parametrize(
    "array",
    [
        pa.array([255, None], pa.uint8()),
        pa.array([2**32 - 1], pa.uint32()),
        pa.array(["a", None, "a"]).dictionary_encode(),
        pa.array(["a"], pa.large_string()),
        pa.array([[1, 2], None, [3, 4]], pa.list_(pa.float32(), 2)).slice(1),
        pa.array([[1], []], pa.large_list(pa.uint16())),
        pa.array([1], pa.timestamp("s", "Asia/Tokyo")),
        pa.nulls(2),
    ],
    ids=lambda array: str(array.type),
)
def test_other_arrow_types_convert_without_loss(array):
    assert to_arrow_array(array, sql_type_of(array.type), "x").to_pylist() == array.to_pylist()


def test_a_value_that_flink_cannot_hold_is_an_error():
    with pytest.raises(gpu.DataError, match="18446744073709551615"):
        to_arrow_array(pa.array([2**64 - 1], pa.uint64()), sql_type_of(pa.uint64()), "x")
