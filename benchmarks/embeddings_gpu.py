"""Embedding training on a GPU, in Marius's configurations, beside an eager torch trainer.

    python -m benchmarks.embeddings_gpu

Only training is timed: not reading, compiling, validation or the first epoch of a throughput run.
`--quick --device cpu` checks the script itself on a machine with no GPU.
"""

from __future__ import annotations

import dataclasses
import statistics
import time

import torch
from torch.nn.functional import cross_entropy

from benchmarks.embeddings_support import Splits, parser, read_splits, show, training_seconds
from flink_gpu.compute.embeddings import trainer
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.edges import Graph
from flink_gpu.compute.embeddings.precision import float32_products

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


def eager_epoch_seconds(splits: Splits, config: TrainingConfig, device: torch.device) -> float:
    """DistMult as a careful user would write it: on the device, with TF32 and no synchronisation."""
    graph = Graph.from_arrow(splits.train)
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


def main() -> None:
    options = parser(__doc__, "cuda").parse_args()
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit("There is no usable GPU. `--quick --device cpu` runs the script without one.")
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
    fb15k, fb15k237 = (
        read_splits(options.data, "umls" if options.quick else name) for name in ("fb15k", "fb15k-237")
    )
    readme, paper, best = (
        dataclasses.replace(config, epochs=2, dim=32) if options.quick else config
        for config in (MARIUS_README, MARIUS_PAPER, TrainingConfig.create("best"))
    )

    model = trainer.train(fb15k.train, readme, device)
    rate = len(fb15k.train) / statistics.median(epoch.seconds for epoch in model.history[1:])
    with float32_products(device, tf32=True), torch.sparse.check_sparse_tensor_invariants(False):
        eager_rate = len(fb15k.train) / eager_epoch_seconds(fb15k, readme, device)

    # The validation split picks the number of epochs, and a second run of that length is judged on test.
    history = trainer.train(fb15k.train, paper, device, validation=fb15k.valid, known=[fb15k.test]).history
    epochs = next((epoch.epoch for epoch in history if epoch.mrr >= 0.805), len(history))
    timed = trainer.train(fb15k.train, dataclasses.replace(paper, epochs=epochs), device)
    started = time.perf_counter()
    mrr = fb15k.test_mrr(timed, device)
    evaluation_seconds = time.perf_counter() - started

    started = time.perf_counter()
    strongest = trainer.train(fb15k237.train, best, device, validation=fb15k237.valid, known=[fb15k237.test])
    best_seconds = time.perf_counter() - started

    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    show(
        f"{'UMLS in place of FB15k' if options.quick else 'FB15k'} on {card}: {model.run['step_path']}",
        [
            (
                "edges/s, Marius's README",
                f"{rate:,.0f}",
                f"{eager_rate:,.0f}",
                f"{rate / eager_rate:.1f}",
                "50M, 8",
            ),
            (f"test MRR, Marius's paper, {epochs} epochs", f"{mrr:.3f}", "", "", "0.80"),
            ("seconds of that training", f"{training_seconds(timed):.2f}", "", "", "2.5"),
            ("seconds of filtered evaluation", f"{evaluation_seconds:.2f}", "", "", "1"),
            (
                "FB15k-237 test MRR, preset best",
                f"{fb15k237.test_mrr(strongest, device):.3f}",
                "",
                "",
                "0.37",
            ),
            ("seconds of that run, with validation", f"{best_seconds:.0f}", "", "", "180"),
        ],
    )


if __name__ == "__main__":
    main()
