"""Embedding training on a card that has no Flink. Only the epochs are timed."""

from __future__ import annotations

import dataclasses
import statistics
import time

import pyarrow as pa
import torch

from benchmarks.embeddings_support import Splits
from benchmarks.figures import Report
from benchmarks.marius import MARIUS_PAPER, MARIUS_README, eager_epochs, sized
from flink_gpu.compute.embeddings import trainer


def throughput(
    report: Report, graph: str, edges: pa.Table, device: torch.device, quick: bool = False
) -> None:
    config = sized(MARIUS_README, quick)
    model = trainer.train(edges, config, device)
    rate = len(edges) / statistics.median(epoch.seconds for epoch in model.history[1:])
    eager_rate = len(edges) / statistics.median(eager_epochs(edges, config, device)[1:])
    name = f"{graph} as in Marius's README, {model.run['step_path']} step"
    report.rate(name, rate, "edges/s", "eager torch", eager_rate, 8)
    report.add("The same", f"{rate / 1e6:.1f}M edges/s", target="50M", met=rate >= 50e6)


def time_to_quality(report: Report, fb15k: Splits, device: torch.device) -> None:
    """The validation split picks the number of epochs, and a second run of that length is judged on test."""
    config = MARIUS_PAPER
    history = trainer.train(fb15k.train, config, device, validation=fb15k.valid, known=[fb15k.test]).history
    epochs = next((epoch.epoch for epoch in history if epoch.mrr >= 0.805), len(history))
    timed = trainer.train(fb15k.train, dataclasses.replace(config, epochs=epochs), device)
    started = time.perf_counter()
    mrr = fb15k.test_mrr(timed, device)
    evaluation, training = time.perf_counter() - started, sum(epoch.seconds for epoch in timed.history)
    report.add(f"Test MRR as in Marius's paper, {epochs} epochs", f"{mrr:.3f}", target="0.80", met=mrr >= 0.8)
    report.add("That training", f"{training:.2f} s", target="2.5 s", met=training <= 2.5)
    report.add("Its evaluation", f"{evaluation:.2f} s", target="1 s", met=evaluation < 1)
