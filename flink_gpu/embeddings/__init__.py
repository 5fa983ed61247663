"""Graph embeddings for link prediction, trained on a table of edges.

model = gpu.embeddings.train(edges, model="complex", dim=200, output="model")
model.evaluate(test, known=[edges, valid]).mrr
model.predict(head="a", relation="r", k=10)
"""

from flink_gpu.compute.embeddings.config import PRESETS, TrainingConfig
from flink_gpu.compute.embeddings.evaluation import Metrics
from flink_gpu.compute.embeddings.model import Epoch, Prediction
from flink_gpu.embeddings.model import Model, load
from flink_gpu.embeddings.training import split, train

__all__ = ["PRESETS", "Epoch", "Metrics", "Model", "Prediction", "TrainingConfig", "load", "split", "train"]
