"""Embedding training on a GPU, in Marius's configurations, beside an eager torch trainer.

    python -m benchmarks.embeddings_gpu

Only training is timed: not reading, compiling, validation or the first epoch of a throughput run.
`--quick --device cpu` checks the script itself on a machine with no GPU.
"""

from __future__ import annotations

import dataclasses
import statistics
import time

import pyarrow as pa
import torch
from torch.nn.functional import cross_entropy

from benchmarks.embeddings_support import Splits, read_splits, training_seconds
from benchmarks.figures import Report, parser
from flink_gpu.compute.embeddings import trainer
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.edges import Graph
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


def eager_epoch_seconds(edges: pa.Table, config: TrainingConfig, device: torch.device) -> float:
    """DistMult as a careful user would write it: on the device, with TF32 and no synchronisation."""
    graph = Graph.from_arrow(edges)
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
    return statistics.median(seconds[1:])


def _sized(config: TrainingConfig, quick: bool) -> TrainingConfig:
    return dataclasses.replace(config, epochs=2, dim=32) if quick else config


def throughput(
    report: Report, graph: str, edges: pa.Table, device: torch.device, quick: bool = False
) -> None:
    config = _sized(MARIUS_README, quick)
    model = trainer.train(edges, config, device)
    rate = len(edges) / statistics.median(epoch.seconds for epoch in model.history[1:])
    with float32_products(device, tf32=True), torch.sparse.check_sparse_tensor_invariants(False):
        eager_rate = len(edges) / eager_epoch_seconds(edges, config, device)
    name = f"{graph} as in Marius's README, {model.run['step_path']} step"
    report.rate(name, rate, "edges/s", "eager torch", eager_rate, 8)
    report.add("The same", f"{rate / 1e6:.1f}M edges/s", target="50M", met=rate >= 50e6)


def time_to_quality(report: Report, fb15k: Splits, device: torch.device, quick: bool = False) -> None:
    """The validation split picks the number of epochs, and a second run of that length is judged on test."""
    config = _sized(MARIUS_PAPER, quick)
    history = trainer.train(fb15k.train, config, device, validation=fb15k.valid, known=[fb15k.test]).history
    epochs = next((epoch.epoch for epoch in history if epoch.mrr >= 0.805), len(history))
    timed = trainer.train(fb15k.train, dataclasses.replace(config, epochs=epochs), device)
    started = time.perf_counter()
    mrr = fb15k.test_mrr(timed, device)
    evaluation, training = time.perf_counter() - started, training_seconds(timed)
    report.add(f"Test MRR as in Marius's paper, {epochs} epochs", f"{mrr:.3f}", target="0.80", met=mrr >= 0.8)
    report.add("That training", f"{training:.2f} s", target="2.5 s", met=training <= 2.5)
    report.add("Its evaluation", f"{evaluation:.2f} s", target="1 s", met=evaluation < 1)


def best_preset(report: Report, splits: Splits, device: torch.device, quick: bool) -> None:
    config, started = _sized(TrainingConfig.create("best"), quick), time.perf_counter()
    model = trainer.train(splits.train, config, device, validation=splits.valid, known=[splits.test])
    seconds = time.perf_counter() - started
    mrr = splits.test_mrr(model, device)
    report.add("Test MRR, FB15k-237, preset best", f"{mrr:.3f}", target="0.37", met=mrr >= 0.37)
    report.add("That run, with validation", f"{seconds:.0f} s", target="180 s", met=seconds <= 180)


def main() -> None:
    options = parser(__doc__, "cuda").parse_args()
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit("There is no usable GPU. `--quick --device cpu` runs the script without one.")
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
    fb15k, fb15k237 = (read_splits("umls" if options.quick else name) for name in ("fb15k", "fb15k-237"))
    with Report("embeddings_gpu", options) as report:
        throughput(report, "FB15k", fb15k.train, device, options.quick)
        time_to_quality(report, fb15k, device, options.quick)
        best_preset(report, fb15k237, device, options.quick)


if __name__ == "__main__":
    main()
