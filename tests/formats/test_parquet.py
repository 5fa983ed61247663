import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flink_gpu.errors import DataError, StorageError, UsageError
from flink_gpu.formats.parquet import MAX_NESTING, scan_parquet
from flink_gpu.formats.parquet_writer import ParquetPartWriter
from flink_gpu.formats.scan import BATCH_BYTES


def saved(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def test_parts_round_trip_with_nulls_and_nesting(tmp_path):
    table = pa.table(
        {
            "id": [2**53 + 1, None, 3],
            "vector": pa.array([[0.5, None], None, []], pa.list_(pa.float32())),
            "point": [{"x": 1, "tags": ["a"]}, None, {"x": None, "tags": None}],
            "counts": pa.array([[("a", 1)], [], None], pa.map_(pa.string(), pa.int32())),
            "price": [decimal.Decimal("1.25"), None, decimal.Decimal("-3.00")],
            "at": pa.array([1, None, 3], pa.timestamp("ns", "UTC")),
            "day": [datetime.date(2024, 1, 5), None, None],
        }
    )
    for part, rows in ((10, table[1:]), (2, table[:1]), (3, table[:0])):
        writer = ParquetPartWriter(tmp_path / f"part-{part}.parquet", table.schema)
        for batch in rows.to_batches(1):
            writer.write(batch)
        writer.close()
    (tmp_path / "_SUCCESS").touch()
    assert scan_parquet(tmp_path).to_arrow().equals(table)


def test_the_writer_copies_its_input_and_checksums_its_pages(tmp_path):
    values = np.random.default_rng(0).random(1000)
    expected, batch = values.tolist(), pa.record_batch([pa.array(values)], ["x"])
    writer = ParquetPartWriter(path := tmp_path / "p.parquet", batch.schema)
    writer.write(batch)
    values[:] = 0
    writer.close()
    assert pq.read_table(path)["x"].to_pylist() == expected
    damaged = bytearray(path.read_bytes())
    damaged[2000] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(DataError, match=r"p\.parquet is damaged"):
        scan_parquet(path).to_arrow()
    with pytest.raises(StorageError, match="cannot be written"):
        ParquetPartWriter(tmp_path / "missing" / "p.parquet", batch.schema)


@pytest.mark.parametrize(
    ("array", "plain"),
    [
        (pa.array([255], pa.uint8()), pa.int16()),
        (pa.array([2**64 - 1], pa.uint64()), pa.decimal128(20, 0)),
        (pa.array(["a", None, "a"]).dictionary_encode(), pa.string()),
        (pa.array([["a"]], pa.large_list(pa.large_string())), pa.list_(pa.string())),
        (pa.array([[1, 2]], pa.list_(pa.float32(), 2)), pa.list_(pa.float32())),
        (pa.array([b"ab"], pa.binary(2)), pa.binary()),
        (pa.array([None]), pa.string()),
        (
            pa.array([{"n": 1}], pa.struct([pa.field("n", pa.uint32(), False)])),
            pa.struct([("n", pa.int64())]),
        ),
    ],
)
def test_types_become_ones_that_flink_has(tmp_path, array, plain):
    column = scan_parquet(saved(tmp_path / "t.parquet", {"x": array})).to_arrow()["x"]
    assert (column.type, column.to_pylist()) == (plain, array.to_pylist())


def test_row_groups_are_split_and_batches_bounded(tmp_path):
    values = np.zeros(20_000 * 256, np.float32)  # tiny on disk, 20 MB in memory
    columns = {"id": np.arange(20_000), "v": pa.FixedSizeListArray.from_arrays(values, 256)}
    scan = scan_parquet(saved(tmp_path / "t.parquet", columns, row_group_size=15_000), split_bytes=1)
    batches = [batch for split in scan.splits for batch in scan.read(split)]
    assert len(scan.splits) == 2
    assert max(batch.nbytes for batch in batches) < 1.1 * BATCH_BYTES
    assert np.array_equal(np.concatenate([batch["id"] for batch in batches]), columns["id"])
    assert next(scan.read(scan.splits[1], ["id"])).schema.names == ["id"]


def test_only_the_columns_asked_for_must_be_readable(tmp_path):
    deep = 1
    for _ in range(MAX_NESTING + 1):
        deep = {"a": deep}
    path = saved(tmp_path / "t.parquet", {"a.b": [1], "deep": [deep], "wait": [datetime.timedelta(1)]})
    assert scan_parquet(path, columns=["a.b"]).to_arrow().to_pydict() == {"a.b": [1]}
    with pytest.raises(DataError, match=r"'deep' .* nested more than"):
        scan_parquet(path)
    with pytest.raises(DataError, match=r"'wait' .* holds duration"):
        scan_parquet(path, columns=["wait"])
    with pytest.raises(UsageError, match="no column 'c'"):
        scan_parquet(path, columns=["c"])


def test_files_widen_to_one_schema_or_are_refused(tmp_path):
    saved(tmp_path / "0.parquet", {"n": pa.array([1], pa.int32()), "v": [[]], "x": [None]})
    saved(tmp_path / "1.parquet", {"x": [0.5], "v": [[1.5]], "n": [2**40]})
    assert scan_parquet(tmp_path).to_arrow().to_pydict() == {
        "n": [1, 2**40],
        "v": [[], [1.5]],
        "x": [None, 0.5],
    }
    saved(tmp_path / "2.parquet", {"x": [0.5], "v": [[1.5]], "n": ["a"]})
    with pytest.raises(DataError, match=r"'n' is string in .*2\.parquet"):
        scan_parquet(tmp_path)


def test_partition_folders_become_columns(tmp_path):
    root = tmp_path / "run=1"
    saved(root / "year=2023" / "zip=007" / "a.parquet", {"x": [1]})
    saved(root / "year=2024" / "zip=__HIVE_DEFAULT_PARTITION__" / "a.parquet", {"x": [2, 3]})
    expected = {"x": [1, 2, 3], "year": [2023, 2024, 2024], "zip": ["007", None, None]}
    assert scan_parquet(root).to_arrow().to_pydict() == expected
    assert scan_parquet(root, columns=["year"]).to_arrow().to_pydict() == {"year": expected["year"]}


FAR = [datetime.datetime(9999, 12, 31, 23, 59, 59, 999_999), datetime.datetime(1, 1, 1), None]
INT96 = {"use_deprecated_int96_timestamps": True, "store_schema": False}


def test_int96_timestamps_keep_their_years_or_their_nanoseconds(tmp_path):
    far = {"at": [datetime.datetime(2024, 1, 1), *FAR], "all": [[], FAR, None, []]}
    assert (
        scan_parquet(saved(tmp_path / "far.parquet", far, row_group_size=1, **INT96)).to_arrow().to_pydict()
        == far
    )
    fine = {"at": pa.array([0, 1_700_000_000_123_456_789], pa.timestamp("ns"))}
    assert scan_parquet(saved(tmp_path / "fine.parquet", fine, **INT96)).to_arrow().equals(pa.table(fine))
    with pytest.raises(DataError, match="no one type holds INT96"):
        scan_parquet(tmp_path, columns=["at"])


def test_dates_that_sparks_legacy_calendar_would_move_are_refused(tmp_path):
    table = pa.table({"day": [datetime.date(1, 1, 3)], "recent": [datetime.date(2024, 1, 5)]})
    notes = {"org.apache.spark.version": "3.5.0", "org.apache.spark.legacyDateTime": ""}
    pq.write_table(table.replace_schema_metadata(notes), path := tmp_path / "t.parquet")
    assert scan_parquet(path, columns=["recent"]).to_arrow().equals(table.select(["recent"]))
    with pytest.raises(DataError, match="legacy calendar"):
        scan_parquet(path).to_arrow()


def test_another_format_is_named(write):
    with pytest.raises(DataError, match=r"t\.csv is damaged or in another format"):
        scan_parquet(write("a,b\n1,2\n" * 9, "t.csv"))
