"""Embedding training on a card that has no Flink. Only the epochs are timed."""

from __future__ import annotations

import dataclasses
import statistics
import time

import pyarrow as pa
import torch

from benchmarks.embeddings_support import Splits
from benchmarks.figures import Report
from benchmarks.marius import (
    MARIUS_PAPER,
    MARIUS_README,
    eager_epochs,
    epochs_to_quality,
    report_quality,
    report_rate,
    sized,
)
from flink_gpu.compute.embeddings import trainer


def throughput(
    report: Report, graph: str, edges: pa.Table, device: torch.device, quick: bool = False
) -> None:
    config = sized(MARIUS_README, quick)
    model = trainer.train(edges, config, device)
    rate = len(edges) / statistics.median(epoch.seconds for epoch in model.history[1:])
    eager_rate = len(edges) / statistics.median(eager_epochs(edges, config, device)[1:])
    name = f"{graph} as in Marius's README, {model.run['step_path']} step"
    report_rate(report, name, rate, eager_rate)


def time_to_quality(report: Report, fb15k: Splits, device: torch.device) -> None:
    config = MARIUS_PAPER
    history = trainer.train(fb15k.train, config, device, validation=fb15k.valid, known=[fb15k.test]).history
    epochs = epochs_to_quality(history)
    timed = trainer.train(fb15k.train, dataclasses.replace(config, epochs=epochs), device)
    started = time.perf_counter()
    mrr = fb15k.test_mrr(timed, device)
    evaluation, training = time.perf_counter() - started, sum(epoch.seconds for epoch in timed.history)
    report_quality(report, epochs, mrr, training, evaluation)
