"""Losses and their gradients with respect to the scores, written out so that no graph is recorded."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.sampling import EdgeBatch

_LOG2_E = math.log2(math.e)
_LOWEST = torch.finfo(torch.float32).min / 4
# Shares below this power of two change nothing, and as subnormal numbers they slow a CPU's products.
_LEAST_EXPONENT = -60.0


class LossTerms(NamedTuple):
    """Weighted losses and gradients. A negative's gradient is `d_negatives_CQN * scale_CQ1`.

    The scale is kept apart because it is cheaper to apply to [Q, D] matrices than to the scores.
    """

    losses_CQ: Tensor
    d_positives_CQ: Tensor
    d_negatives_CQN: Tensor
    scale_CQ1: Tensor


def loss_terms(
    config: TrainingConfig, batch: EdgeBatch, positives_CQ: Tensor, negatives_CQN: Tensor
) -> LossTerms:
    """Compute the configured loss. `negatives_CQN` is overwritten."""
    compute = _softmax if config.loss == "softmax" else _pairwise
    losses_CQ, d_positives_CQ, d_negatives_CQN, total_CQ = compute(config, batch, positives_CQ, negatives_CQN)
    weights_CQ = batch.weights_CQ
    scale_CQ1 = (weights_CQ / total_CQ).unsqueeze(-1)
    return LossTerms(losses_CQ * weights_CQ, d_positives_CQ * weights_CQ, d_negatives_CQN, scale_CQ1)


def _softmax(
    config: TrainingConfig, batch: EdgeBatch, positives_CQ: Tensor, negatives_CQN: Tensor
) -> tuple[Tensor, ...]:
    logits_CQN = _weighted_logits(batch, negatives_CQN)
    peak_CQ = torch.maximum(logits_CQN.amax(-1), positives_CQ)
    # On a CPU exp2 takes half the time of exp, and the change of base rides on the subtraction.
    torch.add((peak_CQ * -_LOG2_E).unsqueeze(-1), logits_CQN, alpha=_LOG2_E, out=logits_CQN)
    shares_CQN = logits_CQN.clamp_min_(_LEAST_EXPONENT).exp2_()
    others_CQ = shares_CQN.sum(-1)
    total_CQ = others_CQ + (positives_CQ - peak_CQ).exp_()
    return total_CQ.log() + peak_CQ - positives_CQ, -others_CQ / total_CQ, shares_CQN, total_CQ


def _pairwise(
    config: TrainingConfig, batch: EdgeBatch, positives_CQ: Tensor, negatives_CQN: Tensor
) -> tuple[Tensor, ...]:
    """The losses that average over negatives. Only self_adversarial has a temperature above 0."""
    assert config.margin is not None
    logits_CQN = _weighted_logits(batch, negatives_CQN * (config.temperature or 0.0))
    shares_CQN = logits_CQN.sub_(logits_CQN.amax(-1, keepdim=True).clamp_min_(_LOWEST)).exp_()
    # The largest share is 1, unless a query's only negative is its own target.
    total_CQ = shares_CQN.sum(-1).clamp_min_(1.0)
    if config.loss == "margin":
        gaps_CQN = negatives_CQN.add_((config.margin - positives_CQ).unsqueeze(-1)).clamp_min_(0)
        losses_CQ = torch.linalg.vecdot(shares_CQN, gaps_CQN) / total_CQ
        shares_CQN *= gaps_CQN.sign_()
        return losses_CQ, -shares_CQN.sum(-1) / total_CQ, shares_CQN, total_CQ
    shifted_CQN, misses_CQ = negatives_CQN.add_(config.margin), -(positives_CQ + config.margin)
    losses_CQ = softplus(misses_CQ) + torch.linalg.vecdot(shares_CQN, softplus(shifted_CQN)) / total_CQ
    return losses_CQ, -misses_CQ.sigmoid(), shares_CQN.mul_(shifted_CQN.sigmoid_()), total_CQ


def _weighted_logits(batch: EdgeBatch, logits_CQN: Tensor) -> Tensor:
    """Add the negatives' log weights in place, and rule out each query's own target."""
    columns_CQ1 = batch.target_columns_CQ.unsqueeze(-1)
    penalty_CQ1 = torch.zeros_like(columns_CQ1, dtype=logits_CQN.dtype).masked_fill_(
        columns_CQ1 >= 0, -math.inf
    )
    logits_CQN += batch.log_weights_CN.unsqueeze(1)
    return logits_CQN.scatter_add_(-1, columns_CQ1.clamp_min(0), penalty_CQ1)
