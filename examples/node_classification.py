"""Predict the topics of Cora's papers from their words and citations, given 20 labels of each topic.

python examples/node_classification.py FOLDER

FOLDER holds the public split of Cora (Sen et al., 2008; Yang, Cohen and Salakhutdinov, 2016): edges.tsv,
features.tsv with each paper and the numbers of its words, and train_nodes.tsv, valid_nodes.tsv and
test_nodes.tsv with each paper and its topic.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

import flink_gpu as gpu

if len(sys.argv) != 2:
    sys.exit(__doc__)
folder = Path(sys.argv[1])
t_env = gpu.environment(parallelism=1)

papers = [list(map(int, line.split())) for line in (folder / "features.tsv").read_text().splitlines()]
words = np.zeros((len(papers), 1 + max(max(numbers, default=0) for _, *numbers in papers)), np.float32)
for row, (_, *numbers) in enumerate(papers):
    words[row, numbers] = 1
features = gpu.from_arrow(t_env, pa.table({"id": [paper[0] for paper in papers], "vector": list(words)}))
edges = gpu.read_edges(t_env, folder / "edges.tsv")
labels, valid, test = (
    gpu.read_csv(t_env, folder / f"{split}_nodes.tsv", names=["id", "label"], header=False)
    for split in ("train", "valid", "test")
)

classifier = gpu.embeddings.train_classifier(
    edges, labels, features=features, validation=valid, progress=True
)
print(classifier.evaluate(test))

t_env.create_temporary_view("predicted", classifier.predict(test))
mistakes = "SELECT * FROM predicted WHERE prediction <> label ORDER BY probability DESC LIMIT 5"
print("\nThe most confident mistakes:")
for row in gpu.to_arrow(t_env.sql_query(mistakes)).to_pylist():
    print(f"  paper {row['id']} is topic {row['label']}, not {row['prediction']} ({row['probability']:.0%})")
