"""The graph gangs, from arguments that are checked here for Python, SQL and Java alike."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flink_gpu import checks
from flink_gpu.distributed.gang import Gang, Task
from flink_gpu.errors import UsageError
from flink_gpu.runtime.types import Schema

if TYPE_CHECKING:
    from flink_gpu.compute.graph.jobs import GraphJob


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
        self._edges: dict[str, Any] = {"head": head, "tail": tail, "weight": weight, "node": node}
        self._edges["directed"] = bool(directed)

    def pagerank(self, *, damping: float, sources: checks.Ids | None, **stopping: Any) -> Task:
        options = checks.check_stopping(**stopping)
        options["damping"] = checks.check_number(damping, "damping", below=1)
        ids = None if sources is None else checks.id_list(sources, self.strings, "sources")
        return self._task(lambda graph: graph.pagerank(ids, **options))

    def components(self) -> Task:
        return self._task(lambda graph: graph.components())

    def paths(self, *, source: checks.Ids, max_distance: float | None) -> Task:
        ids, is_open = checks.id_list(source, self.strings, "source"), max_distance in (None, math.inf)
        limit = math.inf if is_open else checks.check_number(max_distance, "max_distance")
        return self._task(lambda graph: graph.paths(ids, limit))

    def _task(self, run: Callable[[GraphJob], None]) -> Task:
        edges = self._edges

        def body(gang: Gang) -> None:
            from flink_gpu.compute.graph.jobs import GraphJob

            run(GraphJob(gang, **edges))

        return Task(body, self._columns)
