"""The lookup, backward pass and Adagrad update of 200 features, in a loop of `gpu.train`."""

from __future__ import annotations

from functools import partial
from typing import Any

import pyarrow as pa
import torch

import flink_gpu as gpu
from benchmarks.figures import Report
from benchmarks.recommend import eager
from benchmarks.recommend.support import BATCH, DIM, id_batches, seconds_a_step, sizes


def seconds_of_steps(ctx: Any, quick: bool) -> list[float]:
    device, counts = ctx.device.type, sizes(200, 1000 if quick else 100_000)
    batches = id_batches(counts, 1 if quick else 4 if device == "cpu" else 32, device)
    tables = {f"C{at}": gpu.recommend.EmbeddingTable(size, DIM) for at, size in enumerate(counts)}
    layer = gpu.recommend.EmbeddingLayer(tables, device=device)
    bags = eager.Bags(counts, DIM).to(device)
    optimizer = eager.sparse_optimizer(bags)
    gradient = torch.randn(BATCH, len(counts) * DIM, device=device) / BATCH

    def packed(ids_BF: torch.Tensor) -> None:
        layer({"ids": ids_BF}).concat().backward(gradient)
        layer.step()

    def separate(ids_FB: torch.Tensor) -> None:
        torch.cat(bags(ids_FB), dim=1).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    by_feature = [ids.T.long().contiguous() for ids in batches]
    return seconds_a_step(device, quick, (packed, batches), (separate, by_feature))


def run(report: Report, device: str, quick: bool) -> None:
    unused = gpu.from_arrow(gpu.environment(1), pa.table({"unused": [0]}))
    loop = partial(seconds_of_steps, quick=quick)
    [[ours, theirs]] = gpu.train(unused, loop, workers=1, device=device, progress=False)
    report.add(
        "Embedding layer alone, 200 features, a step",
        f"{1e3 * ours:,.1f} ms",
        f"{1e3 * theirs:,.1f} ms, 200 EmbeddingBags",
        times_better=theirs / ours,
        target="10 times" if device == "cuda" else "",
        met=theirs / ours >= 10 if device == "cuda" else None,
    )
