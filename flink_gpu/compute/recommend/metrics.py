"""Quality figures over the rows of all ranks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import DataError, NumericalError
from flink_gpu.kernels.category_keys import mix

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
    recall: float | None = field(default=None, repr=False)
    """The share of a group's positive rows that are among its k best. This and the rest need `by`."""
    ndcg: float | None = field(default=None, repr=False)
    groups: int | None = field(default=None, repr=False)
    """How many groups have a positive row. The means are over those."""

    @property
    def loss(self) -> float:
        return self.log_loss

    def __str__(self) -> str:
        figures = f"AUC {self.auc:.4f}  log loss {self.log_loss:.4f}  accuracy {self.accuracy:.2%}"
        return f"{figures}{_ranking(self)}  ({self.rows:,} rows, {self.positives:,} positive)"


@dataclass(frozen=True)
class RegressionMetrics:
    rmse: float
    mae: float
    r2: float
    """The share of the label's variance that the model explains. NaN where it has none."""
    rows: int
    recall: float | None = field(default=None, repr=False)
    """As in `Metrics`. A row counts as positive where its label is above 0, and the label is its gain."""
    ndcg: float | None = field(default=None, repr=False)
    groups: int | None = field(default=None, repr=False)

    @property
    def loss(self) -> float:
        """On a scale that several labels can share."""
        return (self.rmse**2 if math.isnan(self.r2) else 1 - self.r2) / 2

    def __str__(self) -> str:
        figures = f"RMSE {self.rmse:.4g}  MAE {self.mae:.4g}  R2 {self.r2:.4f}"
        return f"{figures}{_ranking(self)}  ({self.rows:,} rows)"


@dataclass(frozen=True)
class PairMetrics:
    loss: float
    """The cross entropy of each row's item among those of some other rows."""
    rows: int

    def __str__(self) -> str:
        return f"loss {self.loss:.4f}  ({self.rows:,} rows)"


OneResult = Metrics | RegressionMetrics | PairMetrics
Result = OneResult | dict[str, OneResult]
"""A model of several labels has one for each."""


def by_label(result: Result) -> dict[str, OneResult]:
    """The only label has the name ""."""
    return result if isinstance(result, dict) else {"": result}


def figures_of(result: Result) -> dict[str, float]:
    """The plain numbers. With several labels, a name ends in its label's."""
    return {
        f"{name}_{label}" if label else name: value
        for label, metrics in by_label(result).items()
        for name, value in vars(metrics).items()
        if value is not None
    }


def describe(result: Result, separator: str = "\n") -> str:
    return separator.join(
        f"{label}: {each}" if label else str(each) for label, each in by_label(result).items()
    )


def result_from(saved: Mapping[str, Any]) -> Result:
    """The inverse of `dataclasses.asdict`."""
    if all(isinstance(each, Mapping) for each in saved.values()):
        return {label: by_label(result_from(each))[""] for label, each in saved.items()}
    return (Metrics if "auc" in saved else RegressionMetrics if "rmse" in saved else PairMetrics)(**saved)


def _ranking(metrics: Metrics | RegressionMetrics) -> str:
    return "" if metrics.groups is None else f"  recall {metrics.recall:.4f}  NDCG {metrics.ndcg:.4f}"


def measure(logits: Tensor, labels: Tensor, group: Group, weights: Tensor | None = None) -> Metrics:
    """The metrics of all ranks' rows, exactly, on every rank. The tensors are float32 on the CPU."""
    weights = torch.ones_like(labels) if weights is None else weights
    losses = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    terms = [labels, losses, (logits > 0) == (labels > 0)]
    rows, mass, (share, loss, accuracy) = weighted_means(terms, weights, group)
    positives = int(group.all_reduce(labels.sum(dtype=torch.float64)))
    pairs = share * (1 - share) * mass**2 if 0 < positives < rows else 0
    ordered = _ordered_pairs(logits.numpy(), labels.numpy(), weights.numpy(), group) if pairs else math.nan
    return Metrics(ordered / (pairs or 1), loss, accuracy, rows, positives)


def measure_numbers(
    predictions: Tensor, labels: Tensor, deviation: float, group: Group, weights: Tensor
) -> RegressionMetrics:
    """Both are in units of `deviation`."""
    errors = predictions.double() - labels
    rows, _, (mean, squared, absolute) = weighted_means(
        [labels, errors.square(), errors.abs()], weights, group
    )
    _, _, (variance,) = weighted_means([(labels.double() - mean).square()], weights, group)
    explained = 1 - squared / variance if variance > 1e-12 else math.nan
    return RegressionMetrics(deviation * math.sqrt(squared), deviation * absolute, explained, rows)


def weighted_means(terms: Sequence[Tensor], weights: Tensor, group: Group) -> tuple[int, float, list[float]]:
    """Over all ranks: the number of rows, their weight, and the mean of each of the `terms`."""
    parts = [torch.ones_like(weights), weights, *(weights.double() * term for term in terms)]
    rows, mass, *sums = group.all_reduce(
        torch.stack([part.sum(dtype=torch.float64) for part in parts])
    ).tolist()
    if not mass:
        raise DataError("The table has no rows to evaluate. Check its source and its filters.")
    if not all(map(math.isfinite, sums)):
        raise NumericalError(
            "Some scores are not finite. Train with lower learning rates, or scale the input."
        )
    return int(rows), mass, [total / mass for total in sums]


def measure_groups(
    keys: np.ndarray, scores: np.ndarray, gains: np.ndarray, k: int, group: Group
) -> dict[str, Any]:
    """Recall and NDCG among the `k` best rows of each uint64 key. Rows of equal score share their places."""
    if group.size > 1:
        owners = mix(keys) % np.uint64(group.size)
        columns = [torch.from_numpy(column) for column in (keys.view(np.int64), scores, gains)]
        parts = ([column[owners == rank] for rank in range(group.size)] for column in columns)
        keys, scores, gains = (torch.cat(group.all_to_all(each)).numpy() for each in parts)
    order = np.lexsort((-scores, keys))
    distinct, members = np.unique(keys[order], return_inverse=True)
    scores, gains = scores[order], gains[order].astype(np.float64).clip(0)
    places = np.arange(len(members)) - members.searchsorted(members)
    ties = np.cumsum((places == 0) | (scores != np.roll(scores, 1))) - 1
    discounts = (places < k) / np.log2(places + 2)

    def totals(values: np.ndarray, worth: Any = None) -> np.ndarray:
        shared = 1 if worth is None else (np.bincount(ties, worth) / np.bincount(ties))[ties]
        return np.bincount(members, values * shared, len(distinct))

    positives, ideal = totals(gains > 0), totals(gains[np.lexsort((-gains, members))] * discounts)
    counts = positives > 0
    shares = (
        totals(gains > 0, places < k)[counts] / positives[counts],
        totals(gains, discounts)[counts] / ideal[counts],
    )
    own = torch.tensor([counts.sum(), *map(np.sum, shares)], dtype=torch.float64)
    groups, recall, ndcg = group.all_reduce(own).tolist()
    return {
        "recall": recall / (groups or math.nan),
        "ndcg": ndcg / (groups or math.nan),
        "groups": int(groups),
    }


def _ordered_pairs(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, group: Group) -> float:
    """Each rank is sent the counts of one range of scores, so none has to hold all rows."""
    counts = _tally(logits, labels * weights, (1 - labels) * weights)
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
