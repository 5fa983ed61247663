"""Rank the nodes of a graph, and summarise its components and distances in SQL.

python examples/graph_analytics.py EDGES
"""

import sys

import flink_gpu as gpu

if len(sys.argv) != 2:
    sys.exit(__doc__)

t_env = gpu.environment(parallelism=2)
edges = gpu.persist(gpu.read_edges(t_env, sys.argv[1]))


def show(title: str, query: str) -> list[dict]:
    rows = gpu.to_arrow(t_env.sql_query(query)).to_pylist()
    print(title, *(f"  {row}" for row in rows), sep="\n")
    return rows


t_env.create_temporary_view("scores", gpu.graph.pagerank(edges))
first = show("Highest PageRank", "SELECT * FROM scores ORDER BY score DESC LIMIT 5")[0]["node"]

t_env.create_temporary_view("components", gpu.graph.connected_components(edges))
sizes = "SELECT component, COUNT(*) AS nodes FROM components GROUP BY component ORDER BY nodes DESC LIMIT 3"
show("Largest components", sizes)

t_env.create_temporary_view("hops", gpu.graph.bfs(edges, first, directed=False))
show(f"Hops from {first}", "SELECT distance, COUNT(*) AS nodes FROM hops GROUP BY distance ORDER BY distance")
