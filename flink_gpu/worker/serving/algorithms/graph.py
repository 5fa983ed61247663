"""Graph analytics. Each writes a table with a row for each node."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from flink_gpu.compute.graph.tasks import GraphTasks
from flink_gpu.distributed.gang import Task
from flink_gpu.worker.serving.calls import Call, Outcome
from flink_gpu.worker.serving.declaring import algorithm


@algorithm("table")
def pagerank(call: Call, **settings: Any) -> Outcome:
    """PageRank of a table of edges, as `node` and `score`."""
    graph = _graph(call, settings)
    return _run(call, graph.pagerank(**settings | {"sources": _ids(graph, settings["sources"])}))


@algorithm("table")
def connected_components(call: Call, **settings: Any) -> Outcome:
    """The components of a table of edges, as `node` and `component`."""
    return _run(call, _graph(call, settings | {"directed": False}).components())


@algorithm("table")
def shortest_paths(call: Call, **settings: Any) -> Outcome:
    """The lightest paths along a table of edges, as `node`, `distance` and `predecessor`."""
    graph = _graph(call, settings)
    return _run(call, graph.paths(**settings | {"source": _ids(graph, settings["source"])}))


@algorithm("table")
def bfs(call: Call, **settings: Any) -> Outcome:
    """The paths of fewest edges, as `node`, `distance` and `predecessor`."""
    return shortest_paths(call, **settings)


def _graph(call: Call, settings: dict[str, Any]) -> GraphTasks:
    """Takes the graph's own settings out of `settings`."""
    layout = {name: settings.pop(name, None) for name in ("head", "tail", "weight", "directed")}
    return GraphTasks(call.schema(), call.schema("nodes") if "nodes" in call.inputs else None, **layout)


def _ids(graph: GraphTasks, ids: list[Any] | None) -> Any:
    """SQL gives every id as text. One that is no number is refused later."""
    if ids is not None and not graph.strings:
        with suppress(ValueError):
            return [int(one) for one in ids]
    return ids


def _run(call: Call, task: Task) -> Outcome:
    call.keep(result=call.output)
    task(call.gang)
    return Outcome({"nodes": call.gather()["result"]})
