"""Training on 13 dense and 26 Zipf columns. The baseline is given its batches encoded and on the device."""

from __future__ import annotations

import statistics
from itertools import pairwise

import numpy as np
import pyarrow as pa
import torch

import flink_gpu as gpu
from benchmarks.figures import Report
from benchmarks.recommend import eager
from benchmarks.recommend.support import BATCH, DENSE, criteo, seconds_a_step, sizes


def run(report: Report, device: str, quick: bool) -> None:
    counts = sizes(26, 10_000 if quick else 1_000_000)
    steps = 2 if quick else 24 if device == "cpu" else 256
    rows = criteo(counts, steps * BATCH)
    table = gpu.from_arrow(gpu.environment(1), rows)
    batches = _encoded(rows, len(counts), device)[: 12 if device == "cpu" else 64]
    for model, title in (("wide_deep", "Wide & Deep"), ("dlrm", "DLRM")):
        ours = _epoch_seconds(table, counts, model, device, 2 if quick else 4) / steps
        [theirs] = seconds_a_step(device, quick, (eager.trainer(model, counts, device), batches))
        target = 1.5 if device == "cpu" else 5
        report.add(
            f"{title} on Criteo-shaped rows, batch 8,192",
            f"{BATCH / ours:,.0f} rows/s",
            f"{BATCH / theirs:,.0f} rows/s, eager torch",
            times_better=theirs / ours,
            target=f"{target} times",
            met=theirs / ours >= target,
        )


def _epoch_seconds(table: object, counts: list[int], model: str, device: str, epochs: int) -> float:
    """The median epoch after the first, with its shuffling, hashing and copying."""
    records: list[gpu.LogRecord] = []
    gpu.recommend.train(
        table,
        "clicked",
        dense=DENSE,
        categorical=[
            gpu.recommend.Categorical(f"C{at}", hash_buckets=size) for at, size in enumerate(counts)
        ],
        buckets=0,
        model=model,
        batch_size=BATCH,
        epochs=epochs,
        device=device,
        progress=False,
        on_log=records.append,
    )
    ends = [record.time for record in records if "epoch" in record.values]
    return statistics.median(end - start for start, end in pairwise(ends))


def _encoded(rows: pa.Table, features: int, device: str) -> list[tuple[torch.Tensor, ...]]:
    def encode(batch: pa.RecordBatch) -> tuple[torch.Tensor, ...]:
        dense = np.stack([batch[name].to_numpy() for name in DENSE], axis=1)
        ids = np.stack([batch[f"C{at}"].to_numpy() for at in range(features)])
        labels = batch["clicked"].to_numpy(zero_copy_only=False).astype(np.float32)
        return tuple(torch.from_numpy(part).to(device) for part in (np.log(dense), ids, labels))

    return list(map(encode, rows.to_batches(BATCH)))
