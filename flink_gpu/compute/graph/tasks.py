"""The graph gangs, from arguments that are checked here for Python, SQL and Java alike."""

from __future__ import annotations

import math
from typing import Any

from flink_gpu import checks
from flink_gpu.compute.linalg.task import Task
from flink_gpu.errors import UsageError
from flink_gpu.runtime.types import Schema


class GraphTasks:
    """What can be run on the gang's "input" of edges and, if there is one, its input "nodes"."""

    def __init__(
        self, edges: Schema, nodes: Schema | None, *, head: str, tail: str, weight: str | None, directed: bool
    ) -> None:
        self.strings = checks.holds_strings(edges, head, "head")
        others = {tail: checks.holds_strings(edges, tail, "tail")}
        if weight is not None:
            checks.column_type(edges, weight, "numbers", "weight")
        node = None
        if nodes is not None:
            names = list(nodes)
            if len(names) > 1 and "node" not in names:
                raise UsageError(
                    f"nodes has the columns {names}. Select the one with the ids, or name it node."
                )
            node = names[0] if len(names) == 1 else "node"
            others[f"{node} of nodes"] = checks.holds_strings(nodes, node, "nodes")
        if unlike := [name for name, strings in others.items() if strings != self.strings]:
            raise UsageError(
                f"Of the columns {head} and {unlike[0]}, one holds strings and one integers. Cast one."
            )
        self._columns = {"input": [head, tail, weight], "nodes": [node]}
        self._layout = {
            "head": head,
            "tail": tail,
            "weight": weight,
            "node": node,
            "directed": bool(directed),
        }

    def pagerank(
        self,
        *,
        damping: float,
        sources: checks.Ids | None,
        iterations: int | None,
        max_iterations: int | None,
        tolerance: float | None,
    ) -> Task:
        return self._task(
            "run_pagerank",
            damping=checks.check_number(damping, "damping", below=1),
            sources=None if sources is None else checks.id_list(sources, self.strings, "sources"),
            **checks.check_stopping(iterations, max_iterations, tolerance),
        )

    def components(self) -> Task:
        return self._task("run_components")

    def paths(self, *, source: checks.Ids, max_distance: float | None) -> Task:
        is_open = max_distance in (None, math.inf)
        return self._task(
            "run_paths",
            sources=checks.id_list(source, self.strings, "source"),
            limit=math.inf if is_open else checks.check_number(max_distance, "max_distance"),
            counts_hops=self._layout["weight"] is None,
        )

    def _task(self, function: str, **options: Any) -> Task:
        return Task(f"graph.jobs:{function}", {"layout": self._layout, **options}, self._columns)
