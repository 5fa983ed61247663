"""The quality of the encoders, in memory and from the partition buffer.

Cora's public split, as the mean of five seeds, and FB15k-237 with GraphSAGE. Both keep their best epoch
on the validation split and report the test split. The trainer runs in this process, without Flink.
Cora's baseline is the same GCN in plain torch, trained on the whole graph at once.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.nn.functional import cross_entropy, dropout

from benchmarks.arrow_graphs import preprocess_arrow
from benchmarks.figures import Report, data_folder, parser
from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.gnn.classes import ClassObjective
from flink_gpu.compute.embeddings.gnn.classifier import NodeClasses
from flink_gpu.compute.embeddings.gnn.config import ClassifierConfig, EncoderConfig
from flink_gpu.compute.embeddings.gnn.links import LinkObjective
from flink_gpu.compute.embeddings.gnn.trainer import train
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.formats.edges import scan_edges
from flink_gpu.runtime.batches import arrow_from_dense

SPLITS = ("train", "valid", "test")
PLACES: dict[str, dict[str, Any]] = {
    "in memory": {"partitions": 1},
    "4 of 16 partitions from disk": {"partitions": 16, "buffer_partitions": 4, "placement": "disk"},
}


class Cora:
    def __init__(self) -> None:
        folder = data_folder("cora")
        self.pairs = np.loadtxt(folder / "edges.tsv", dtype=np.int64, usecols=(0, 2))
        self.labels = [np.loadtxt(folder / f"{split}_nodes.tsv", dtype=np.int64) for split in SPLITS]
        self.features = np.zeros((2708, 1433), np.float32)
        for line in (folder / "features.tsv").read_text().splitlines():
            node, *words = map(int, line.split())
            self.features[node, words] = 1

    def classify(
        self, folder: Path, device: torch.device, seeds: range, **settings: Any
    ) -> list[NodeClasses]:
        edges = pa.table(dict(zip(("head", "tail"), self.pairs.T, strict=True)))
        nodes = pa.table({"id": np.arange(len(self.features)), "vector": arrow_from_dense(self.features)})
        graph = preprocess_arrow(edges, folder / "graph", settings["partitions"], nodes=nodes)
        models = []
        for seed in seeds:
            task = ClassObjective(
                graph, ClassifierConfig(seed=seed, **settings), [self.table(0)], [self.table(1)]
            )
            train(task, device, TrainingRequest(scratch=folder / "model"))
            models.append(NodeClasses(folder / "model"))
        return models

    def table(self, split: int) -> pa.Table:
        return pa.table(dict(zip(("id", "label"), self.labels[split].T, strict=True)))

    def full_batch_accuracy(self, config: ClassifierConfig, seed: int, device: torch.device) -> float:
        torch.manual_seed(seed)
        looped = torch.eye(len(self.features))
        looped[self.pairs[:, 0], self.pairs[:, 1]] = looped[self.pairs[:, 1], self.pairs[:, 0]] = 1
        scale = looped.sum(1).rsqrt()
        smoothing = (looped * scale * scale[:, None]).to_sparse().to(device)
        features = torch.from_numpy(self.features).to_sparse().to(device)
        training, validation, test = (torch.from_numpy(part.T).to(device) for part in self.labels)
        first, second = (torch.nn.Linear(*sizes).to(device) for sizes in pairwise(config.widths(1433, 7)))
        parameters = [*first.parameters(), *second.parameters()]
        optimizer = torch.optim.Adam(
            parameters, config.encoder_learning_rate, weight_decay=config.weight_decay
        )

        def logits(share: float) -> torch.Tensor:
            kept = features.clone()
            dropout(kept.values(), share, inplace=True)
            hidden = (smoothing @ (kept @ first.weight.T) + first.bias).relu()
            return smoothing @ (dropout(hidden, share) @ second.weight.T) + second.bias

        accuracies = []
        for _ in range(config.epochs or 0):
            optimizer.zero_grad()
            cross_entropy(logits(config.dropout or 0)[training[0]], training[1]).backward()
            optimizer.step()
            with torch.no_grad():
                best = logits(0).argmax(1)
            accuracies.append(
                [(best[nodes] == truth).float().mean().item() for nodes, truth in (validation, test)]
            )
        return max(accuracies, key=lambda pair: pair[0])[1]


def cora(report: Report, options: argparse.Namespace, device: torch.device) -> None:
    data, seeds = Cora(), range(1 if options.quick else 5)
    for place, settings in PLACES.items():
        with tempfile.TemporaryDirectory() as folder:
            models = data.classify(
                Path(folder), device, seeds, epochs=5 if options.quick else None, **settings
            )
        accuracy = statistics.mean(model.evaluate([data.table(2)]).accuracy for model in models)
        baseline = ""
        if settings["partitions"] == 1:
            theirs = statistics.mean(
                data.full_batch_accuracy(models[0].config, seed, device) for seed in seeds
            )
            baseline = f"{theirs:.3f}, full-batch torch"
        report.add(
            f"Cora accuracy, GCN, {place}", f"{accuracy:.3f}", baseline, target="0.80", met=accuracy >= 0.8
        )


def links(report: Report, options: argparse.Namespace, device: torch.device) -> None:
    name, files = ("UMLS", "umls/{}.tsv") if options.quick else ("FB15k-237", "fb15k-237/{}.tsv.gz")
    folder_name, pattern = files.split("/")
    edges, validation, test = (
        scan_edges(data_folder(folder_name) / pattern.format(split)).to_arrow() for split in SPLITS
    )
    for place, settings in PLACES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            graph = preprocess_arrow(
                edges, folder / "graph", settings["partitions"], validation=validation, test=test
            )
            config = TrainingConfig.create(
                "fast", epochs=1 if options.quick else None, validation_edges=2000, **settings
            )
            train(
                LinkObjective(graph, config, EncoderConfig(encoder="graphsage")),
                device,
                TrainingRequest(scratch=folder / "model"),
            )
            model = model_files.load(folder / "model").to(device)
        mrr = model.evaluate(test, [edges, validation]).mrr
        report.add(f"{name} MRR, GraphSAGE, {place}", f"{mrr:.3f}", target="0.28", met=mrr >= 0.28)


def main() -> None:
    options = parser(__doc__).parse_args()
    device = torch.device(options.device, 0) if options.device == "cuda" else torch.device("cpu")
    with Report("gnn", options) as report:
        cora(report, options, device)
        links(report, options, device)


if __name__ == "__main__":
    main()
