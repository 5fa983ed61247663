"""Train embeddings on an edge list, then predict links and score edges in SQL.

python examples/graph_embeddings.py [EDGES]     # without a file, downloads FB15k-237
"""

import sys

import flink_gpu as gpu

t_env = gpu.environment(parallelism=1)
if len(sys.argv) > 1:
    edges, valid, test = gpu.embeddings.split(gpu.read_edges(t_env, sys.argv[1]))
else:
    files = gpu.datasets.download("fb15k-237")
    edges, valid, test = (gpu.persist(gpu.read_edges(t_env, path)) for path in files)

model = gpu.embeddings.train(edges, preset="fast", validation=valid, known=[test], patience=3, progress=True)
print(model.evaluate(test, known=[edges, valid]))

edge = gpu.to_arrow(test).slice(0, 1).to_pylist()[0]
print(f"\nHeld out: {edge['head']} {edge['relation']} {edge['tail']}. Predicted:")
for name, score in model.predict(edge["head"], edge["relation"], k=5, known=[edges]):
    print(f"  {score:6.2f}  {name}")

t_env.create_temporary_view("test", test)
t_env.create_temporary_function("edge_score", model.udf())
doubtful = "SELECT *, edge_score(head, relation, tail) AS score FROM test ORDER BY score NULLS LAST LIMIT 5"
print("\nThe least plausible test edges:")
for row in gpu.to_arrow(t_env.sql_query(doubtful)).to_pylist():
    print(f"  {row['score']:6.2f}  {row['head']} {row['relation']} {row['tail']}")
