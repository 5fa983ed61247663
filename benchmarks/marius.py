"""Marius's two configurations, their targets, and an eager torch trainer for the first."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import torch
from torch.nn.functional import cross_entropy

from benchmarks.figures import Report
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.edges import EncodedGraph
from flink_gpu.kernels.precision import float32_products

MARIUS_README = TrainingConfig(
    model="distmult",
    dim=128,
    batch_size=10_000,
    chunks=16,
    negatives=512,
    sampler="uniform",
    n3=0.0,
    epochs=21,
)
MARIUS_PAPER = TrainingConfig(
    dim=400, batch_size=10_000, chunks=20, negatives=1000, sampler="batch", epochs=60
)


def eager_epochs(edges: pa.Table, config: TrainingConfig, device: torch.device) -> list[float]:
    """The seconds of each epoch, as a careful user would write it: with TF32 and no synchronisation."""
    with float32_products(device, "tf32"), torch.sparse.check_sparse_tensor_invariants(False):
        return _train_distmult(edges, config, device)


def _train_distmult(edges: pa.Table, config: TrainingConfig, device: torch.device) -> list[float]:
    graph = EncodedGraph.from_arrow(edges)
    triples, count, dim = graph.triples_T3.to(device), len(graph.relations), config.dim
    entities = torch.nn.Embedding(len(graph.entities), dim, sparse=True, device=device)
    relations = torch.nn.Embedding(2 * count, dim, sparse=True, device=device)
    optimizer = torch.optim.Adagrad([entities.weight, relations.weight], lr=0.1)
    for table in (entities, relations):
        torch.nn.init.normal_(table.weight, std=1e-3)
    seconds = []
    for _ in range(config.epochs):
        started = time.perf_counter()
        for batch in triples[torch.randperm(len(triples), device=device)].split(config.batch_size):
            h, r, t = batch[: len(batch) - len(batch) % config.chunks].view(config.chunks, -1, 3).unbind(-1)
            drawn = torch.randint(len(graph.entities), (config.chunks, config.negatives), device=device)
            heads, tails, negatives = entities(torch.cat([h, t, drawn], 1)).tensor_split(
                [h.shape[1], 2 * h.shape[1]], 1
            )
            queries = torch.cat([heads, tails], 1) * relations(torch.cat([r, r + count], 1))
            positives = (queries * torch.cat([tails, heads], 1)).sum(-1, keepdim=True)
            scores = torch.cat([positives, queries @ negatives.mT], -1).flatten(0, 1)
            loss = cross_entropy(scores, scores.new_zeros(len(scores), dtype=torch.int64), reduction="sum")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()
        seconds.append(time.perf_counter() - started)
    return seconds


def sized(config: TrainingConfig, quick: bool) -> TrainingConfig:
    return dataclasses.replace(config, epochs=2, dim=32) if quick else config


def report_rate(report: Report, name: str, rate: float, eager_rate: float) -> None:
    report.rate(name, rate, "edges/s", "eager torch", eager_rate, 8)
    report.add("The same", f"{rate / 1e6:.1f}M edges/s", target="50M", met=rate >= 50e6)


def epochs_to_quality(history: Sequence[Any]) -> int:
    """The validation split picks the number of epochs, and a second run of that length is judged on test."""
    return next((epoch.epoch for epoch in history if epoch.mrr >= 0.805), len(history))


def report_quality(report: Report, epochs: int, mrr: float, training: float, evaluation: float) -> None:
    report.add(f"Test MRR as in Marius's paper, {epochs} epochs", f"{mrr:.3f}", target="0.80", met=mrr >= 0.8)
    report.add("That training", f"{training:.2f} s", target="2.5 s", met=training <= 2.5)
    report.add("Its evaluation", f"{evaluation:.2f} s", target="1 s", met=evaluation < 1)
