"""Adding its neighbours' vectors to a node's.

Training on edges alone teaches a sparse graph little about nodes that are two steps apart. With a share of
the neighbours' vectors in each, nodes that have a neighbour in common score high, the more so if it is rare.
"""

from __future__ import annotations

import torch
from torch import Tensor

_VALUES_AT_ONCE = 1 << 22


def smoothed(entities_ED: Tensor, triples_T3: Tensor, weights_T: Tensor, share: float) -> Tensor:
    """Each edge counts as its weight over the root of its ends' weighted degrees."""
    ends_T2, device = triples_T3[:, ::2], entities_ED.device
    degrees_E = torch.bincount(ends_T2.flatten(), weights_T.repeat_interleave(2), len(entities_ED))
    factors_T = (share * weights_T * inverse_roots(degrees_E)[ends_T2].prod(1)).to(device)
    result_ED = entities_ED.clone()
    for own, other in (ends_T2.to(device).T, ends_T2.to(device).T.flip(0)):
        add_neighbours(result_ED, own, entities_ED, other, factors_T)
    return result_ED


def inverse_roots(degrees: Tensor) -> Tensor:
    return degrees.float().rsqrt().where(degrees > 0, 0)


def add_neighbours(sums: Tensor, rows: Tensor, vectors: Tensor, neighbours: Tensor, factors: Tensor) -> None:
    stride, device = max(1, _VALUES_AT_ONCE // vectors.shape[1]), sums.device
    for own, others, each in zip(*(part.split(stride) for part in (rows, neighbours, factors)), strict=True):
        terms = vectors.index_select(0, others.to(vectors.device)).to(device).mul_(each.to(device)[:, None])
        sums.index_add_(0, own.to(device), terms)
