"""Quality figures over the rows of all ranks."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import DataError, NumericalError

_SAMPLES_A_RANK = 64


@dataclass(frozen=True)
class Metrics:
    auc: float
    """The chance that a positive row outscores a negative one, with ties as half. NaN without both."""
    log_loss: float
    accuracy: float
    """With a score above 0.5 as positive."""
    rows: int
    positives: int


def measure(logits: Tensor, labels: Tensor, group: Group) -> Metrics:
    """The metrics of all ranks' rows, exactly, on every rank. Both tensors are float32 on the CPU."""
    losses = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    parts = [torch.ones_like(labels), labels, losses, (logits > 0) == (labels > 0)]
    totals = group.all_reduce(torch.stack([part.sum(dtype=torch.float64) for part in parts]))
    rows, positives, loss, correct = totals.tolist()
    if not rows:
        raise DataError("The table has no rows to evaluate. Check its source and its filters.")
    if not math.isfinite(loss):
        raise NumericalError(
            "Some scores are not finite. Train with lower learning rates, or scale the input."
        )
    pairs = positives * (rows - positives)
    auc = _ordered_pairs(logits.numpy(), labels.numpy(), group) / pairs if pairs else math.nan
    return Metrics(auc, loss / rows, correct / rows, int(rows), int(positives))


def _ordered_pairs(logits: np.ndarray, labels: np.ndarray, group: Group) -> float:
    """Each rank is sent the counts of one range of scores, so none has to hold all rows."""
    counts = _tally(logits, labels, 1 - labels)
    if group.size > 1:
        sample = torch.from_numpy(counts[:: len(counts) // _SAMPLES_A_RANK + 1, 0].copy())
        pooled = torch.cat(group.all_gather(sample)).sort().values.numpy()
        bounds = pooled[len(pooled) * np.arange(1, group.size) // group.size]
        parts = np.split(counts, np.searchsorted(counts[:, 0], bounds))
        counts = _tally(*torch.cat(group.all_to_all(list(map(torch.from_numpy, parts)))).numpy().T)
    _, positives, negatives = counts.T
    on_lower_ranks = sum(group.all_gather_objects(float(negatives.sum()))[: group.rank])
    below = on_lower_ranks + np.cumsum(negatives) - negatives / 2
    return float(group.all_reduce(torch.tensor([(positives * below).sum()], dtype=torch.float64)))


def _tally(scores: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """A row for each distinct score, ascending: the score, its positives and its negatives."""
    distinct, inverse = np.unique(scores, return_inverse=True)
    sums = [np.bincount(inverse, each, len(distinct)) for each in (positives, negatives)]
    return np.stack([distinct, *sums], axis=1, dtype=np.float64)
