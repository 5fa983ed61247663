"""Generated data in the shape of Criteo's click logs, and a timer for steps."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

BATCH = 8192
DIM = 16
MODELS = {"wide_deep": "Wide & Deep", "dlrm": "DLRM"}
DENSE = [f"I{number}" for number in range(13)]


def sizes(features: int, largest: int) -> list[int]:
    """From a handful of values to `largest`, as in Criteo's columns."""
    return np.geomspace(4, largest, features).astype(int).tolist()


def zipf(random: np.random.Generator, size: int, rows: int) -> np.ndarray:
    """Ids below `size` whose frequencies fall with the 1.05th power of their rank, in no order."""
    cumulative = np.cumsum(np.arange(1, size + 1) ** -1.05)
    ranks = np.searchsorted(cumulative, random.random(rows) * cumulative[-1])
    return np.random.default_rng(size).permutation(size)[ranks]


def id_batches(counts: Sequence[int], batches: int, device: str, seed: int = 0) -> list[torch.Tensor]:
    random = np.random.default_rng(seed)
    ids = np.stack([zipf(random, size, batches * BATCH) for size in counts], axis=1).astype(np.int32)
    return list(torch.from_numpy(ids).to(device).split(BATCH))


def criteo(counts: Sequence[int], rows: int) -> pa.Table:
    random = np.random.default_rng(0)
    columns = {name: random.lognormal(size=rows).astype(np.float32) for name in DENSE}
    columns |= {f"C{number}": zipf(random, size, rows) for number, size in enumerate(counts)}
    chance = 0.1 + 0.2 * (columns["C3"] % 2) + 0.2 * (columns["I0"] > 1)
    return pa.table(columns | {"clicked": random.random(rows) < chance})


def encoded(rows: pa.Table, features: int, device: str) -> list[tuple[torch.Tensor, ...]]:
    """Batches of dense values, ids by feature, and labels."""

    def encode(batch: pa.RecordBatch) -> tuple[torch.Tensor, ...]:
        dense = np.stack([batch[name].to_numpy() for name in DENSE], axis=1)
        ids = np.stack([batch[f"C{at}"].to_numpy() for at in range(features)])
        labels = batch["clicked"].to_numpy(zero_copy_only=False).astype(np.float32)
        return tuple(torch.from_numpy(part).to(device) for part in (np.log(dense), ids, labels))

    return list(map(encode, rows.to_batches(BATCH)))


def seconds_a_step(
    device: str, quick: bool, *sides: tuple[Callable[[Any], Any], Sequence[Any]]
) -> list[float]:
    """Each side's median over passes through its batches. The sides take turns, after one pass to warm up."""
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(2 if quick else 4):
        for (step, batches), own in zip(sides, times, strict=True):
            start = time.perf_counter()
            for batch in batches:
                step(batch)
            if device == "cuda":
                torch.cuda.synchronize()
            own.append((time.perf_counter() - start) / len(batches))
    return [statistics.median(own[1:]) for own in times]
