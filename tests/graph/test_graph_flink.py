import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import flink_gpu as gpu

pytestmark = pytest.mark.flink


def rows(table):
    return [tuple(row.values()) for row in gpu.to_arrow(table).to_pylist()]


@pytest.fixture
def roads(t_env):
    columns = {"head": ["a", "b", "a", "x"], "tail": ["b", "c", "c", "y"], "weight": [1.0, 0.5, 4.0, 1.0]}
    return gpu.from_arrow(t_env, pa.table(columns))


def test_pagerank_of_a_file_matches_graphalytics(t_env, device, data):
    folder = data / "graphalytics" / "example"
    scores = gpu.graph.pagerank(
        gpu.read_edges(t_env, folder / "example-directed.e"), iterations=2, device=device
    )
    found = sorted((int(node), score) for node, score in rows(scores))
    assert_allclose(found, np.loadtxt(folder / "example-directed-PR"))


def test_components_of_sql_rows_with_a_lone_node(t_env, device):
    edges = t_env.sql_query(
        "SELECT * FROM (VALUES (5, 9000000000, 'x'), (3, 5, 'y'), (8, 7, 'z')) AS t(a, b, c)"
    )
    nodes = gpu.from_arrow(t_env, pa.table({"id": [-1, 3]}))
    found = gpu.graph.connected_components(edges, head="a", tail="b", nodes=nodes, device=device)
    assert rows(found) == [(-1, -1), (3, 3), (5, 3), (7, 7), (8, 7), (9000000000, 3)]


def test_paths_on_string_ids(roads, device):
    unreached = [("x", None, None), ("y", None, None)]
    found = gpu.graph.shortest_paths(roads, "a", device=device)
    assert rows(found) == [("a", 0, None), ("b", 1, "a"), ("c", 1.5, "b"), *unreached]
    found = gpu.graph.bfs(roads, "c", directed=False, device=device)
    assert rows(found) == [("a", 1, "c"), ("b", 1, "c"), ("c", 0, None), *unreached]


def test_no_edges_give_no_nodes(t_env):
    nothing = pa.array([], pa.int32())
    assert rows(gpu.graph.pagerank(gpu.from_arrow(t_env, pa.table({"head": nothing, "tail": nothing})))) == []


@pytest.mark.parametrize(
    ("tail", "weight", "message"),
    [("b", -1.0, "weight -1"), (None, 1.0, "'tail' holds a NULL"), ("c", 1.0, "no node 'b'")],
)
def test_bad_edges_are_named(t_env, tail, weight, message):
    edges = pa.table({"head": ["a"], "tail": pa.array([tail], pa.string()), "weight": [weight]})
    with pytest.raises(gpu.DataError, match=message):
        gpu.graph.shortest_paths(gpu.from_arrow(t_env, edges), "b", workers=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda edges: gpu.graph.bfs(edges, 1), "ids are strings"),
        (lambda edges: gpu.graph.bfs(edges, []), "source is empty"),
        (lambda edges: gpu.graph.pagerank(edges, damping=1), "below 1"),
        (lambda edges: gpu.graph.pagerank(edges, head="weight"), "integers or strings"),
        (lambda edges: gpu.graph.pagerank(edges, nodes=edges), "name it node"),
        (lambda edges: gpu.graph.shortest_paths(edges, "a", weight="km"), "Pass weight="),
    ],
)
def test_bad_arguments_are_refused_before_any_job(roads, call, message):
    with pytest.raises(gpu.UsageError, match=message):
        call(roads)
