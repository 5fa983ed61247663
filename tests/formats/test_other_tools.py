"""What pandas, Spark and networkx write, with the writer's own data as the reference."""

import io

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flink_gpu.errors import DataError
from flink_gpu.formats import cells
from flink_gpu.formats.delimited import scan_csv
from flink_gpu.formats.edges import scan_edges
from flink_gpu.formats.parquet import scan_parquet
from flink_gpu.formats.vectors import scan_vectors

SPARK_PART = "part-00000-5c1d0f3e-8a52-4a7e-9f0b-2d6c1e7b9a34-c000.csv"
EDGES = pd.DataFrame({"source": ["n1", "n2", "n3"], "target": ["n2", "n3", "n1"]})
MATRIX = np.random.default_rng(0).random((4, 3)).astype(np.float32)
# Values are trimmed, so these neither begin nor end with a space.
TEXTS = st.from_regex(r'[a#%"\\,]([ab ,;|"\\\t\r\n#é]{0,5}[a"\\,])?', fullmatch=True)


def read(scan):
    return scan.to_arrow().to_pydict()


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize(
    "frame",
    [
        EDGES,
        EDGES[["target", "source"]],
        EDGES.set_axis([0, 1], axis=1),
        EDGES.set_axis(["author", "paper"], axis=1),
        EDGES.set_axis(["x", "y", "z"]),
        EDGES.reset_index(),
        pd.read_csv(io.StringIO(EDGES.to_csv())),
    ],
)
def test_pandas_edges(write, frame, index):
    found = read(scan_edges(write(frame.to_csv(index=index), "edges.csv")))
    assert found == {"head": list(EDGES.source), "relation": ["edge"] * 3, "tail": list(EDGES.target)}


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("ids", [None, [7, 5, 9, 8], list("abcd")])
def test_pandas_vectors_in_numbered_columns(write, ids, index):
    frame = pd.DataFrame(MATRIX).assign(**{"id": ids} if ids else {})
    path = write(frame.to_csv(index=index), "vectors.csv")
    assert read(scan_vectors(path)) == {"id": ids or [0, 1, 2, 3], "vector": MATRIX.tolist()}
    assert np.array_equal(np.float32(read(scan_csv(path))["2"]), MATRIX[:, 2])


@pytest.mark.parametrize("indexed", [0, 1])
def test_pandas_parts_with_and_without_an_index(write, tmp_path, indexed):
    (tmp_path / "parquet").mkdir()
    for part in range(2):
        write(EDGES.to_csv(index=part == indexed), f"csv/{part}.csv")
        (EDGES.set_axis([4, 9, 2]) if part == indexed else EDGES).to_parquet(
            tmp_path / f"parquet/{part}.parquet"
        )
    expected = pd.concat([EDGES, EDGES]).to_dict("list")
    assert read(scan_csv(tmp_path / "csv")) == read(scan_parquet(tmp_path / "parquet")) == expected
    assert read(scan_edges(tmp_path / "csv"))["head"] == expected["source"]


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=8), st.sampled_from([8, 1 << 20]))
def test_any_text_that_pandas_writes(write, monkeypatch, rows, block_bytes):
    frame = pd.DataFrame(rows, columns=["name", "text"]).assign(n=1)
    scan = scan_csv(write(frame.to_csv(index=False, lineterminator="\r\n"), "t.csv"))
    monkeypatch.setattr(cells.read_rows, "__defaults__", (block_bytes,))
    assert read(scan) == frame.to_dict("list")


def as_spark_writes(text):
    needs_quotes = text.startswith("#") or set(text) & set(',"\r\n')
    return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"')) if needs_quotes else text


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=8), st.sampled_from([8, 1 << 20]))
def test_any_text_that_spark_writes(write, monkeypatch, rows, block_bytes):
    lines = [f"{as_spark_writes(name)},{as_spark_writes(text)},1\n" for name, text in rows]
    scan = scan_csv(write("name,text,n\n" + "".join(lines), SPARK_PART))
    monkeypatch.setattr(cells.read_rows, "__defaults__", (block_bytes,))
    found = read(scan)
    assert list(zip(found["name"], found["text"], strict=True)) == rows


def test_the_quotes_tell_how_they_are_escaped_whatever_the_name(write):
    assert read(scan_csv(write('id,text\n1,"a \\"b\\", c"\n2,C:\\dir\n')))["text"] == ['a "b", c', "C:\\dir"]
    assert read(scan_csv(write('id,text\n1,"a ""b"" \\\\"\n', SPARK_PART)))["text"] == ['a "b" \\\\']
    assert read(scan_csv(write('id,text\n1,"a\\\\b"\n'), escape="\\"))["text"] == ["a\\b"]


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize(
    "graph",
    [
        nx.path_graph(["a", "b", "#c", "d"]),
        nx.grid_2d_graph(2, 2),
        nx.karate_club_graph(),
        nx.Graph([(0, 1, {"note": "a, {b}", "length": 9, "weight": np.float64(0.5)}), (1, 2, {})]),
        nx.MultiDiGraph([("a", "b", {"relation": "it's"}), ("a", "b", {"relation": 'a "b"\\'})]),
    ],
)
def test_networkx_edge_lists(tmp_path, graph, delimiter):
    nx.write_edgelist(graph, path := tmp_path / "graph.edgelist", delimiter=delimiter)
    found = scan_edges(path).to_arrow().to_pylist()
    assert [(row["head"], row["relation"], row["tail"], row.get("weight")) for row in found] == [
        (str(head), data.get("relation", "edge"), str(tail), data.get("weight"))
        for head, tail, data in graph.edges(data=True)
    ]


def test_a_weight_that_the_sample_lacks_is_not_dropped(write, monkeypatch):
    monkeypatch.setattr("flink_gpu.formats.edges.INFER_BYTES", 100)
    with pytest.raises(DataError, match="line 101: the first rows have no 'weight'"):
        read(scan_edges(write("a b {}\n" * 100 + "a c {'weight': 2}\n")))
