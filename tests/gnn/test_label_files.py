import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import flink_gpu as gpu
from flink_gpu.cli.embed_nodes import read_labels


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("alice\tred\nbob\tblue\ncarol\tgreen\n", [("alice", "red"), ("bob", "blue"), ("carol", "green")]),
        ("ann red\nbob blue\n", [("ann", "red"), ("bob", "blue")]),
        ("007 1\n7 2\n", [("007", "1"), ("7", "2")]),
        ("label,year,id\nNA,1999,1\n,2001,2\n", [("1", "NA"), ("2", None)]),
    ],
)
def test_labels_are_read_as_they_are_written(tmp_path, text, rows):
    (path := tmp_path / "labels.txt").write_text(text)
    assert [(row["id"], row["label"]) for row in read_labels(str(path)).to_pylist()] == rows


def test_parquet_labels_need_two_columns_or_their_names(tmp_path):
    pq.write_table(pa.table({"paper": [1], "topic": [2]}), path := str(tmp_path / "labels.parquet"))
    assert read_labels(path).to_pylist() == [{"id": 1, "label": 2}]
    pq.write_table(pa.table({"paper": [1], "topic": [2], "year": [3]}), path)
    with pytest.raises(gpu.DataError, match="has 3 columns"):
        read_labels(path)
