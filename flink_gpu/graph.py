"""Graph analytics on a table of edges. docs/graph.md is the manual.

Each function runs now, as one gang, and returns a persisted table with a row for each node, in ascending
order of id. They share these arguments:

    head, tail: The columns that an edge leads from and to. Both hold integers, or both strings.
    nodes: A table of one column, or with a column `node`, that adds nodes without edges.
    directed: False makes every edge lead both ways.
    weight: A column of finite numbers that are not negative.
"""

from __future__ import annotations

import math
from typing import Any

from pyflink.table import Table

from flink_gpu.errors import UsageError
from flink_gpu.linalg import calls
from flink_gpu.operators.flow import schema_of_table

__all__ = ["bfs", "connected_components", "pagerank", "shortest_paths"]


def pagerank(
    edges: Table,
    *,
    damping: float = 0.85,
    sources: Any = None,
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
        sources: An id or several. The walk then restarts only there: personalised PageRank.
        iterations: Run exactly this many rounds, and do not ask for convergence.
        max_iterations: Raise `NumericalError` if this many rounds do not converge. Unset, 1,000.
        tolerance: Converged is when the scores change by at most this in all. Unset, 1e-8.
    """
    graph = _Graph(edges, head, tail, weight, nodes, directed)
    options = {
        "damping": calls.check_number(damping, "damping", below=1),
        "sources": None if sources is None else calls.id_list(sources, graph.strings, "sources"),
        **calls.check_stopping(iterations, max_iterations, tolerance),
    }
    return graph.run("pagerank", "run_pagerank", options, workers, device)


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
    graph = _Graph(edges, head, tail, None, nodes, directed=False)
    return graph.run("connected_components", "run_components", {}, workers, device)


def bfs(
    edges: Table,
    source: Any,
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

    `source` is an id or several. A node that is not reached within `max_distance` has NULL for both.
    """
    return _Graph(edges, head, tail, None, nodes, directed).search(
        "bfs", source, max_distance, workers, device
    )


def shortest_paths(
    edges: Table,
    source: Any,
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
    graph = _Graph(edges, head, tail, weight, nodes, directed)
    return graph.search("shortest_paths", source, max_distance, workers, device)


class _Graph:
    """A graph's tables, checked."""

    def __init__(
        self, edges: Table, head: str, tail: str, weight: str | None, nodes: Table | None, directed: bool
    ) -> None:
        self.strings = calls.holds_strings(edges, head, "head")
        others = {tail: calls.holds_strings(edges, tail, "tail")}
        if weight is not None:
            calls.column_type(edges, weight, "numbers", "weight")
        self._inputs = {"edges": calls.narrowed(edges, [head, tail, weight])}
        node = None
        if nodes is not None:
            names = list(schema_of_table(nodes))
            if len(names) > 1 and "node" not in names:
                raise UsageError(
                    f"nodes has the columns {names}. Select the one with the ids, or name it node."
                )
            node = names[0] if len(names) == 1 else "node"
            others[f"{node} of nodes"] = calls.holds_strings(nodes, node, "nodes")
            self._inputs["nodes"] = calls.narrowed(nodes, [node])
        if unlike := [name for name, strings in others.items() if strings != self.strings]:
            raise UsageError(
                f"Of the columns {head} and {unlike[0]}, one holds strings and one integers. Cast one."
            )
        self._layout = {
            "head": head,
            "tail": tail,
            "weight": weight,
            "node": node,
            "directed": bool(directed),
        }

    def search(
        self, name: str, source: Any, limit: float | None, workers: int | None, device: str | None
    ) -> Table:
        options = {
            "sources": calls.id_list(source, self.strings, "source"),
            "limit": math.inf if limit in (None, math.inf) else calls.check_number(limit, "max_distance"),
            "counts_hops": self._layout["weight"] is None,
        }
        return self.run(name, "run_paths", options, workers, device)

    def run(
        self, name: str, function: str, options: dict[str, Any], workers: int | None, device: str | None
    ) -> Table:
        arguments = {"layout": self._layout, **options}
        done = calls.run(
            name,
            f"graph.jobs:{function}",
            self._inputs,
            arguments,
            outputs=["result"],
            workers=workers,
            device=device,
        )
        return done.tables["result"]
