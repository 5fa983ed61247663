"""Graph analytics on a table of edges. docs/graph.md is the manual.

Each function runs now, as one gang, and returns a persisted table with a row for each node, in ascending
order of id. They share these arguments.

Args:
    head, tail: The columns that an edge leads from and to. Both hold integers, or both strings.
    nodes: A table of one column, or with a column `node`, that adds nodes without edges.
    directed: False makes every edge lead both ways.
    weight: A column of finite numbers that are not negative.
"""

from __future__ import annotations

from pyflink.table import Table

from flink_gpu.checks import Ids
from flink_gpu.compute.graph.tasks import GraphTasks
from flink_gpu.distributed.gang import Task
from flink_gpu.errors import UsageError
from flink_gpu.operators import algorithms
from flink_gpu.operators.flow import schema_of_table

__all__ = ["bfs", "connected_components", "pagerank", "shortest_paths"]


def pagerank(
    edges: Table,
    *,
    damping: float = 0.85,
    sources: Ids | None = None,
    iterations: int | None = None,
    max_iterations: int | None = None,
    tolerance: float | None = None,
    head: str = "head",
    tail: str = "tail",
    weight: str | None = None,
    nodes: Table | None = None,
    directed: bool = True,
    workers: int | None = None,
    device: str | None = None,
) -> Table:
    """`node` and `score`. The scores sum to 1, and a repeated edge counts each time.

    Args:
        damping: The chance that the walk follows an edge, and does not restart.
        sources: An id or several. The walk then restarts only there: personalised PageRank.
        iterations: Run exactly this many rounds, and do not ask for convergence.
        max_iterations: Raise `NumericalError` if this many rounds do not converge. Unset, 1,000.
        tolerance: Converged is when the scores change by at most this in all. Unset, 1e-8.
    """
    stopping = {"iterations": iterations, "max_iterations": max_iterations, "tolerance": tolerance}
    graph = _graph(edges, head, tail, weight, nodes, directed)
    task = graph.pagerank(damping=damping, sources=sources, **stopping)
    return _run("pagerank", task, edges, nodes, workers, device)


def connected_components(
    edges: Table,
    *,
    head: str = "head",
    tail: str = "tail",
    nodes: Table | None = None,
    workers: int | None = None,
    device: str | None = None,
) -> Table:
    """`node` and `component`, the lowest id that it is connected to. The edges' direction does not matter."""
    task = _graph(edges, head, tail, None, nodes, directed=False).components()
    return _run("connected_components", task, edges, nodes, workers, device)


def bfs(
    edges: Table,
    source: Ids,
    *,
    max_distance: int | None = None,
    head: str = "head",
    tail: str = "tail",
    nodes: Table | None = None,
    directed: bool = True,
    workers: int | None = None,
    device: str | None = None,
) -> Table:
    """`node`, `distance` in edges from the nearest source, and `predecessor`, the node before it on the way.

    Args:
        source: An id or several, from which distances count.
        max_distance: A node that is not reached within it has a NULL distance and predecessor.
    """
    task = _graph(edges, head, tail, None, nodes, directed).paths(source=source, max_distance=max_distance)
    return _run("bfs", task, edges, nodes, workers, device)


def shortest_paths(
    edges: Table,
    source: Ids,
    *,
    max_distance: float | None = None,
    head: str = "head",
    tail: str = "tail",
    weight: str = "weight",
    nodes: Table | None = None,
    directed: bool = True,
    workers: int | None = None,
    device: str | None = None,
) -> Table:
    """Like `bfs`, where `distance` is the least sum of weights."""
    if weight is None:
        raise UsageError("shortest_paths needs a column of weights. Use bfs to count edges.")
    task = _graph(edges, head, tail, weight, nodes, directed).paths(source=source, max_distance=max_distance)
    return _run("shortest_paths", task, edges, nodes, workers, device)


def _graph(
    edges: Table, head: str, tail: str, weight: str | None, nodes: Table | None, directed: bool
) -> GraphTasks:
    listed = None if nodes is None else schema_of_table(nodes)
    return GraphTasks(schema_of_table(edges), listed, head=head, tail=tail, weight=weight, directed=directed)


def _run(
    name: str, task: Task, edges: Table, nodes: Table | None, workers: int | None, device: str | None
) -> Table:
    inputs = {"input": edges} if nodes is None else {"input": edges, "nodes": nodes}
    done = algorithms.run(name, task, inputs, outputs=["result"], workers=workers, device=device)
    return done.tables["result"]
