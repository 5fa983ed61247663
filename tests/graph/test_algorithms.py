import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
import scipy.sparse.csgraph
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from flink_gpu.compute.graph import dijkstra
from flink_gpu.compute.graph import edges as edges_module
from flink_gpu.compute.graph.components import connected_components
from flink_gpu.compute.graph.distances import shortest_paths
from flink_gpu.compute.graph.edges import SharedGraph
from flink_gpu.compute.graph.pagerank import pagerank
from flink_gpu.compute.linalg.ids import build_dictionary
from flink_gpu.errors import NumericalError
from tests.linalg.helpers import share_of
from tests.support.ranks import run_ranks

RANKS = pytest.mark.parametrize("ranks", [1, 2, 3])
UNREACHED = 2**63 - 1


def on_graph(ranks, device, nodes, edges, function, weighted=False, directed=True):
    """`edges` has the columns head, tail and, if `weighted`, weight."""

    def body(group):
        parts = torch.tensor(edges[share_of(group, len(edges))], device=device).tensor_split(3)
        blocks = [(part[:, 0].int(), part[:, 1].int(), part[:, 2] if weighted else None) for part in parts]
        return function(SharedGraph(group, torch.device(device), nodes, lambda: blocks, directed))

    return run_ranks(ranks, body)[-1]


def from_node(node):
    return lambda graph: shortest_paths(graph, torch.tensor([node], device=graph.device))


def graphalytics(data, edge_file, result_file):
    """Return the node ids, the edges between their places in that list, and the reference values."""
    folder = data / "graphalytics"
    ids, expected = np.loadtxt(folder / result_file, unpack=True)
    if edge_file.endswith(".e"):
        edges = np.loadtxt(folder / edge_file)
    else:
        lists = [line.split() for line in (folder / edge_file).read_text().splitlines()]
        edges = np.array([(line[0], tail) for line in lists for tail in line[1:]], float)
    edges[:, :2] = np.searchsorted(ids, edges[:, :2])
    return ids, edges, expected


@RANKS
@pytest.mark.parametrize(
    ("edge_file", "result_file", "iterations", "directed"),
    [
        ("pr/dir-input", "pr/dir-output", 14, True),
        ("pr/undir-input", "pr/undir-output", 26, True),
        ("example/example-directed.e", "example/example-directed-PR", 2, True),
        ("example/example-undirected.e", "example/example-undirected-PR", 2, False),
    ],
)
def test_graphalytics_pagerank(ranks, device, data, edge_file, result_file, iterations, directed):
    ids, edges, expected = graphalytics(data, edge_file, result_file)
    scores = on_graph(
        ranks, device, len(ids), edges, lambda g: pagerank(g, iterations=iterations), False, directed
    )
    # The benchmark's own validation allows 0.01%.
    assert_allclose(scores.cpu(), expected, rtol=1e-4)


@RANKS
@pytest.mark.parametrize(
    ("edge_file", "result_file"),
    [
        ("wcc/dir-input", "wcc/dir-output"),
        ("wcc/undir-input", "wcc/undir-output"),
        ("example/example-directed.e", "example/example-directed-WCC"),
        ("example/example-undirected.e", "example/example-undirected-WCC"),
    ],
)
def test_graphalytics_components(ranks, device, data, edge_file, result_file):
    ids, edges, expected = graphalytics(data, edge_file, result_file)
    assert_array_equal(ids[on_graph(ranks, device, len(ids), edges, connected_components).cpu()], expected)


@RANKS
@pytest.mark.parametrize(
    ("edge_file", "result_file", "weighted", "directed"),
    [
        ("bfs/dir-input", "bfs/dir-output", False, True),
        ("bfs/undir-input", "bfs/undir-output", False, True),
        ("example/example-directed.e", "example/example-directed-BFS", False, True),
        ("example/example-undirected.e", "example/example-undirected-BFS", False, False),
        ("sssp/dir-input.e", "sssp/dir-output", True, True),
        ("sssp/undir-input.e", "sssp/undir-output", True, False),
        ("example/example-directed.e", "example/example-directed-SSSP", True, True),
        ("example/example-undirected.e", "example/example-undirected-SSSP", True, False),
    ],
)
def test_graphalytics_distances(ranks, device, data, edge_file, result_file, weighted, directed):
    ids, edges, expected = graphalytics(data, edge_file, result_file)
    distances, _ = on_graph(ranks, device, len(ids), edges, from_node(0), weighted, directed)
    assert_allclose(distances.cpu(), np.where(expected == UNREACHED, np.inf, expected))


@settings(max_examples=15)
@given(nodes=st.integers(1, 40), count=st.integers(0, 80), ranks=st.integers(1, 3), directed=st.booleans())
def test_random_graphs_with_loops_repeats_and_zero_weights(
    device, monkeypatch, nodes, count, ranks, directed
):
    monkeypatch.setattr(edges_module, "_MATRIX_EDGES", 10)
    random = np.random.default_rng([nodes, count])
    edges = np.column_stack([random.integers(nodes, size=(count, 2)), random.integers(4, size=count) / 2])

    def everything(graph):
        teleport = torch.tensor([0], device=graph.device)
        found = pagerank(graph, sources=teleport, tolerance=1e-12), connected_components(graph)
        return [part.cpu().numpy() for part in (*found, *from_node(0)(graph))]

    scores, components, distances, predecessors = on_graph(
        ranks, device, nodes, edges, everything, True, directed
    )

    sums, least = np.zeros((nodes, nodes)), np.full((nodes, nodes), np.inf)
    for head, tail, weight in edges:
        for arc in {(int(head), int(tail))} | (set() if directed else {(int(tail), int(head))}):
            sums[arc] += weight
            least[arc] = min(least[arc], weight)
    sums[sums.sum(axis=1) == 0, 0] = 1
    walk = (sums / sums.sum(axis=1, keepdims=True)).T
    assert_allclose(scores, np.linalg.solve(np.eye(nodes) - 0.85 * walk, 0.15 * np.eye(nodes)[0]), atol=1e-10)

    graph = scipy.sparse.csgraph.csgraph_from_dense(least, null_value=np.inf)
    labels = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    assert_array_equal(components, np.unique(labels, return_index=True)[1][labels])
    assert_array_equal(distances, scipy.sparse.csgraph.dijkstra(graph, indices=0))
    for node in np.flatnonzero(np.isfinite(distances)):
        length, at = 0, node
        for _ in range(nodes):
            if at != 0:
                length, at = length + least[predecessors[at], at], predecessors[at]
        assert (at, length) == (0, distances[node])


def test_a_long_shuffled_chain_is_one_component(device):
    order = np.random.default_rng(0).permutation(50_000)
    edges = np.column_stack([order[:-1], order[1:]])
    assert not on_graph(2, device, len(order), edges, connected_components).any()


@RANKS
@pytest.mark.parametrize("weights", [None, [0.0, 1, 2], [0.1, 0.25, 7]])
def test_a_long_search_that_one_rank_finishes_gives_the_answer_of_the_rounds(
    device, ranks, weights, monkeypatch
):
    random, nodes = np.random.default_rng(ranks), 150
    heads = random.integers(nodes - 3, size=700)
    edges = np.column_stack([heads, heads + random.integers(3, size=700), random.choice(weights or [1], 700)])

    def search(graph):
        sources = torch.tensor([0, 0, 5], device=device)
        return [shortest_paths(graph, sources, limit) for limit in (np.inf, 30)]

    def answers(fits):
        asked = []
        monkeypatch.setattr(dijkstra, "fits", lambda *sizes: asked.append(sizes) or fits)
        found = on_graph(ranks, device, nodes, edges, search, weighted=bool(weights), directed=False)
        assert asked
        return found

    torch.testing.assert_close(answers(fits=True), answers(fits=False), rtol=0, atol=0)


def test_a_very_long_chain_takes_no_round_for_each_node(device):
    chain = np.column_stack([np.arange(99_999), np.arange(1, 100_000)])

    def search(graph):
        return *from_node(0)(graph), graph.group.count_collectives()

    distances, predecessors, collectives = on_graph(2, device, 100_000, chain, search)
    assert distances.tolist() == list(range(100_000)) and predecessors.tolist() == list(range(-1, 99_999))
    assert collectives < 200


def test_several_sources_and_a_limit(device):
    chain = np.column_stack([np.arange(6), np.arange(1, 7)])
    distances, _ = on_graph(
        2, device, 7, chain, lambda g: shortest_paths(g, torch.tensor([0, 4], device=device), 2)
    )
    assert distances.tolist() == [0, 1, 2, np.inf, 0, 1, 2]


@RANKS
def test_pagerank_reports_no_convergence(ranks):
    with pytest.raises(NumericalError, match="did not converge in 3 iterations"):
        on_graph(ranks, "cpu", 3, np.array([[0, 1], [1, 0], [2, 0]]), lambda g: pagerank(g, max_iterations=3))


@RANKS
@pytest.mark.parametrize(
    "ids",
    [[], [2, 0, 1, 1], [7, -3, 7, 20], [2**63 - 1, -(2**63), 5, 5], ["b", "007", "7", "", "b", "Zürich"]],
    ids=str,
)
def test_ids_are_numbered_in_ascending_order(ranks, device, ids):
    strings = "b" in ids

    def body(group):
        own = [ids[place] for place in share_of(group, len(ids))]
        part = pa.array(own, pa.string()) if strings else torch.tensor(own, dtype=torch.int64, device=device)
        dictionary = build_dictionary(group, torch.device(device), lambda: [part], strings)
        assert dictionary.ids.to_pylist() == sorted(set(ids))
        assert [sorted(set(ids))[code] for code in dictionary.encode(part).tolist()] == own

    run_ranks(ranks, body)
