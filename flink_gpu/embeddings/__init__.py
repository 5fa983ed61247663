"""Graph embeddings for link prediction, and node classifiers, trained on a table of edges.

model = gpu.embeddings.train(edges, model="complex", dim=200, output="model")
model.evaluate(test, known=[edges, valid]).mrr
model.predict(head="a", relation="r", k=10)

classifier = gpu.embeddings.train_classifier(edges, labels, features=features)
classifier.predict(nodes)
"""

from flink_gpu.compute.embeddings.config import PRESETS, TrainingConfig
from flink_gpu.compute.embeddings.gnn.classifier import ClassifierMetrics
from flink_gpu.compute.embeddings.gnn.config import ClassifierConfig, EncoderConfig
from flink_gpu.compute.embeddings.history import ClassifierEpoch, Epoch
from flink_gpu.compute.embeddings.metrics import Metrics
from flink_gpu.compute.embeddings.predicting import Prediction
from flink_gpu.embeddings.classifier import Classifier
from flink_gpu.embeddings.loading import load
from flink_gpu.embeddings.model import Model
from flink_gpu.embeddings.preprocessing import Graph, load_graph, preprocess
from flink_gpu.embeddings.splitting import split
from flink_gpu.embeddings.training import encode, train, train_classifier

__all__ = [
    "PRESETS",
    "Classifier",
    "ClassifierConfig",
    "ClassifierEpoch",
    "ClassifierMetrics",
    "EncoderConfig",
    "Epoch",
    "Graph",
    "Metrics",
    "Model",
    "Prediction",
    "TrainingConfig",
    "encode",
    "load",
    "load_graph",
    "preprocess",
    "split",
    "train",
    "train_classifier",
]
