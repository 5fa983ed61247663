"""The figures that sum up the ranks of test edges."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from flink_gpu.checks import check_count
from flink_gpu.compute.embeddings import keys
from flink_gpu.errors import NumericalError

SIDES = ("tail", "head")
"""In the order of a `Ranker`'s queries."""
_USUAL_HITS = (1, 3, 10)


@dataclass(frozen=True)
class Breakdown:
    """The figures of some of the edges, for the head or the tail alone."""

    mrr: float
    hits: dict[int, float]
    edges: int


class SamplePrediction(NamedTuple):
    """A test edge, the rank of its tail, and the tails that the model puts first."""

    head: str
    relation: str
    tail: str
    rank: float
    best: list[str]


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """Ranking quality, averaged over the head and the tail of every ranked edge."""

    mrr: float
    hits_at_1: float
    hits_at_3: float
    hits_at_10: float
    mean_rank: float
    auc: float
    """The chance that an edge outscores one of its filtered corruptions; a tie counts half."""
    edges: int
    """How many edges were ranked."""
    unseen: int
    """How many edges were left out, because training never saw one of their names."""
    candidates: int
    """How many entities each edge was ranked against, before filtering."""
    hits: dict[int, float] = field(default_factory=dict, repr=False, hash=False)
    """The share of ranks of at most k, for 1, 3, 10 and each k that was asked for."""
    by_side: dict[str, Breakdown] = field(default_factory=dict, repr=False, hash=False)
    """By the end that was ranked: "head" or "tail"."""
    by_relation: dict[str, dict[str, Breakdown]] = field(default_factory=dict, repr=False, hash=False)
    """By relation, most edges first, and then by side."""
    samples: tuple[SamplePrediction, ...] = field(default=(), repr=False, compare=False)

    def figures(self) -> dict[str, float]:
        """The plain numbers, with `hits_at_k` for each k."""
        numbers = {name: value for name, value in vars(self).items() if isinstance(value, int | float)}
        return numbers | {f"hits_at_{k}": share for k, share in self.hits.items()}


def check_hits(hits: int | Iterable[int] | None) -> tuple[int, ...]:
    listed = (
        hits if isinstance(hits, Iterable) and not isinstance(hits, str) else [] if hits is None else [hits]
    )
    return tuple(check_count(k, "Each k in hits") for k in listed)


def summarise(counts_2Q: Tensor, *, unseen: int, candidates: int, hits: Sequence[int] = ()) -> Metrics:
    """The metrics of what `Ranker.ranks` returns."""
    ranks_Q, corruptions_Q = counts_2Q.numpy()
    if np.isnan(ranks_Q).any():
        raise NumericalError(
            "Some scores are NaN or infinite, so edges cannot be ranked. "
            "Train again with a lower learning_rate."
        )
    whole = _breakdown(ranks_Q, sorted({*_USUAL_HITS, *hits}))
    return Metrics(
        mrr=whole.mrr,
        **{f"hits_at_{k}": whole.hits[k] for k in _USUAL_HITS},  # type: ignore[arg-type]
        mean_rank=float(ranks_Q.mean()),
        auc=1 - float(((ranks_Q - 1) / corruptions_Q.clip(1)).mean()),
        edges=len(ranks_Q) // 2,
        unseen=unseen,
        candidates=candidates,
        hits=whole.hits,
        by_side=_by_side(ranks_Q.reshape(2, -1), whole.hits),
    )


def by_relation(
    ranks_2T: np.ndarray, relations_T: np.ndarray, names: Sequence[str], hits: Mapping[int, float]
) -> dict[str, dict[str, Breakdown]]:
    groups = sorted(keys.by_home(relations_T), key=lambda group: -len(group[1]))
    return {names[relation]: _by_side(ranks_2T[:, places], hits) for relation, places in groups}


def _by_side(ranks_2T: np.ndarray, hits: Iterable[int]) -> dict[str, Breakdown]:
    return {side: _breakdown(ranks, hits) for side, ranks in zip(SIDES, ranks_2T, strict=True)}


def _breakdown(ranks: np.ndarray, hits: Iterable[int]) -> Breakdown:
    shares = {k: int(np.count_nonzero(ranks <= k)) / len(ranks) for k in hits}
    return Breakdown(float((1 / ranks).mean()), shares, len(ranks))
