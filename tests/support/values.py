"""A table with every type that both Flink and Arrow have, with extremes, empties and NULLs."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa

_MOMENTS = [dt.datetime(1969, 12, 31, 23, 59, 59, 999000), dt.datetime(2024, 2, 29, 12)]
_POINT = pa.struct([("x", pa.int32()), ("odd `name`", pa.list_(pa.string()))])
_COLUMNS = {
    "boolean": (pa.bool_(), [True, False]),
    "tinyint": (pa.int8(), [-128, 127]),
    "smallint": (pa.int16(), [-32768, 32767]),
    "int": (pa.int32(), [-(2**31), 2**31 - 1]),
    "bigint": (pa.int64(), [-(2**63), 2**53 + 1]),
    "float": (pa.float32(), [float("-inf"), 1.5]),
    "double": (pa.float64(), [5e-324, -0.1]),
    "short decimal": (pa.decimal128(10, 2), [Decimal("-0.01"), Decimal("99999999.99")]),
    "long decimal": (pa.decimal128(38, 10), [Decimal("-" + "9" * 28 + "." + "9" * 10), Decimal(1)]),
    "string": (pa.string(), ["", "Zürich 🐿"]),
    "bytes": (pa.binary(), [b"", b"\x00\xff" * 9]),
    "date": (pa.date32(), [dt.date(1, 1, 1), dt.date(9999, 12, 31)]),
    "time": (pa.time32("ms"), [dt.time(0), dt.time(23, 59, 59, 999000)]),
    "millis": (pa.timestamp("ms"), _MOMENTS),
    "micros": (pa.timestamp("us"), [-1, 1_700_000_000_123_456]),
    "nanos": (pa.timestamp("ns"), [-1, 1_700_000_000_123_456_789]),
    "instant": (pa.timestamp("us", "UTC"), _MOMENTS),
    "duration": (pa.duration("ms"), [-1, 86_400_001]),
    "months": (pa.month_day_nano_interval(), [(-1, 0, 0), (25, 0, 0)]),
    "vector": (pa.list_(pa.float32()), [[], [1.0, 2.0, 3.0]]),
    "holes": (pa.list_(pa.float64()), [[1.0], [None, 2.0]]),
    "flags": (pa.list_(pa.bool_()), [[True] * 9, [False, None]]),
    "nested": (pa.list_(pa.list_(pa.int16())), [[[1], None, []], [[2, None]]]),
    "map": (pa.map_(pa.string(), pa.list_(pa.int64())), [[], [("z", [1]), ("a", None), ("m", [])]]),
    "row": (_POINT, [{"x": None, "odd `name`": ["a", None]}, {"x": 1, "odd `name`": None}]),
    "rows": (pa.list_(_POINT), [[None], [{"x": 2, "odd `name`": []}]]),
}


def every_type(repeats=4):
    columns = {
        name: pa.array([None, *values, values[0], None] * repeats, type_)
        for name, (type_, values) in _COLUMNS.items()
    }
    return pa.table({"id": pa.array(range(5 * repeats)), **columns})
