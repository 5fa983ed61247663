"""Every public data file loads with the counts that its source states or that plain Python finds."""

import csv

import numpy as np
import pytest

from flink_gpu.formats.delimited import scan_csv
from flink_gpu.formats.edges import scan_edges
from flink_gpu.formats.vectors import scan_vectors


@pytest.mark.parametrize(
    ("pattern", "edges", "entities", "relations"),
    [
        ("fb15k/*.gz", 592_213, 14_951, 1_345),
        ("fb15k-237/*.gz", 310_116, 14_541, 237),
        ("umls/*.tsv", 6_529, 135, 46),
        ("cora/edges.tsv", 5_278, 2_708, 1),
        ("snap/as20graph.txt", 26_467, 6_474, 1),
        ("snap/votes.txt", 103_689, 7_115, 1),
    ],
)
def test_graphs(data, pattern, edges, entities, relations):
    table = scan_edges(data / pattern, split_bytes=300_000).to_arrow()
    names = {*table["head"].unique().to_pylist(), *table["tail"].unique().to_pylist()}
    assert table.column_names == ["head", "relation", "tail"]
    assert (len(table), len(names), len(table["relation"].unique())) == (edges, entities, relations)


def test_graphalytics_and_cora(data):
    paths = [*(data / "graphalytics").glob("*/*"), *(data / "cora").glob("[fltv]*.tsv")]
    assert len(paths) > 40
    for path in paths:
        rows = [line.split() for line in path.read_text().splitlines() if line.strip()]
        if path.name.endswith(("input", "features.tsv")):
            table = scan_edges(path, adjacency=True).to_arrow().select(["head", "tail"])
            expected = [[row[0], tail] for row in rows for tail in row[1:]]
        elif path.suffix == ".e":
            table = scan_edges(path).to_arrow().select(["head", "tail", "weight"])
            expected = [[head, tail, float(weight)] for head, tail, weight in rows]
        elif path.suffix != ".properties":
            table = scan_csv(path).to_arrow()
            expected = [[int(cell) if cell.isdigit() else float(cell) for cell in row] for row in rows]
        else:
            continue
        assert [list(row.values()) for row in table.to_pylist()] == expected, path


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("adult/adult.data", 32_561),
        ("adult/adult.test", 16_281),
        ("ml-latest-small/movies.csv", 9_742),
        ("ml-latest-small/ratings.csv", 100_836),
    ],
)
def test_tables(data, name, count):
    table = scan_csv(data / name, split_bytes=1 << 20).to_arrow()
    with open(data / name, encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert (table.column_names, len(table)) == (header, count)
    assert [[str(v) for v in row.values()] for row in table.take(np.arange(0, count, 7)).to_pylist()] == [
        [cell.strip() for cell in row] for row in rows[::7]
    ]


@pytest.mark.parametrize(
    ("name", "options", "shape", "first_id"),
    [
        ("sift5k/sift-dataset-5k.tsv", {}, (5_000, 128), 100_001),
        ("sift5k/sift-query-3.tsv", {}, (3, 128), 0),
        ("mnist5k/mnist_5k.csv.gz", {"ignore_columns": [-1]}, (5_000, 784), 0),
    ],
)
def test_vectors(data, name, options, shape, first_id):
    table = scan_vectors(data / name, **options).to_arrow()
    reference = np.loadtxt(data / name, delimiter="," if "csv" in name else "\t")[:, : shape[1]]
    assert np.array_equal(table["vector"].combine_chunks().flatten().to_numpy().reshape(shape), reference)
    assert table["id"].to_pylist() == list(range(first_id, first_id + shape[0]))
