"""One batch's loss and gradients in torch, on either device. The fused kernels are checked against this.

The loss is a sum over queries, so a step size means the same at any batch size.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.decoders import MIN_SQUARED_DISTANCE, Decoder
from flink_gpu.compute.embeddings.losses import loss_terms
from flink_gpu.compute.embeddings.sampling import EdgeBatch
from flink_gpu.kernels.precision import product_error


class Gradients(NamedTuple):
    """A row for each of the batch's `entity_ids` and `relation_ids_CQ`. The loss leaves out N3."""

    loss: Tensor
    entities: Tensor
    relations: Tensor


class TorchGradients:
    """Built-in decoders take three matrix products and no autograd. A user's module takes autograd,
    which also leaves gradients on the module's own parameters."""

    def __init__(self, config: TrainingConfig, decoder: Decoder) -> None:
        self._config = config
        self._decoder = decoder
        self._scores_CQN = torch.empty(0)

    def __call__(self, entities_ED: Tensor, relations_RD: Tensor, batch: EdgeBatch) -> Gradients:
        rows = entities_ED.index_select(0, batch.entity_ids)
        shape = batch.relation_ids_CQ.shape
        relation_CQD = relations_RD.index_select(0, batch.relation_ids_CQ.flatten()).unflatten(0, shape)
        differentiate = self._explicitly if self._decoder.module is None else self._by_autograd
        loss, d_rows, d_relation_CQD = differentiate(batch, rows, relation_CQD)
        if self._config.n3:
            decoder, weights_CQ1 = self._decoder, 3 * self._config.n3 * batch.weights_CQ.unsqueeze(-1)
            # An entity's row is the source of one query and the target of another.
            _add_n3(split_rows(batch, d_rows)[0], split_rows(batch, rows)[0], 2 * weights_CQ1, decoder)
            if decoder.regularises_relations:
                _add_n3(d_relation_CQD, relation_CQD, weights_CQ1, decoder)
        return Gradients(loss, d_rows, d_relation_CQD.flatten(0, 1))

    def _explicitly(
        self, batch: EdgeBatch, rows: Tensor, relation_CQD: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        decoder = self._decoder
        source_CQD, negative_CND = split_rows(batch, rows)
        target_CQD = swap_halves(source_CQD)
        query_CQD = decoder.query(source_CQD, relation_CQD)
        d_rows = torch.empty_like(rows)
        d_source_CQD, d_negative_CND = split_rows(batch, d_rows)

        # A matrix this large would otherwise be mapped afresh, page by page, in every step.
        shape = (*query_CQD.shape[:2], negative_CND.shape[1])
        if self._scores_CQN.shape != shape:
            self._scores_CQN = rows.new_empty(shape)
        scores_CQN = torch.bmm(query_CQD, negative_CND.mT, out=self._scores_CQN)

        if decoder.is_distance:
            gap_CQD = target_CQD - query_CQD
            own_distance_CQ = _root(gap_CQD.square().sum(-1))
            norms_CQN = query_CQD.square().sum(-1, keepdim=True) + negative_CND.square().sum(-1).unsqueeze(1)
            squares_CQN = torch.add(norms_CQN, scores_CQN, alpha=-2, out=scores_CQN)
            # A smaller distance is lost in the product's rounding, and its gradient would be noise over it.
            distances_CQN = _root(squares_CQN.clamp_min_(norms_CQN.mul_(product_error(rows))))
            terms = loss_terms(self._config, batch, -own_distance_CQ, -distances_CQN)
            pulls_CQN = terms.d_negatives_CQN.mul_(terms.scale_CQ1).div_(distances_CQN)
            own_pull_CQD = gap_CQD.mul_((terms.d_positives_CQ / own_distance_CQ).unsqueeze(-1))
            d_query_CQD = torch.baddbmm(own_pull_CQD, pulls_CQN, negative_CND)
            d_query_CQD.addcmul_(query_CQD, pulls_CQN.sum(-1, keepdim=True), value=-1)
            torch.bmm(pulls_CQN.mT, query_CQD, out=d_negative_CND)
            d_negative_CND.addcmul_(negative_CND, pulls_CQN.sum(1).unsqueeze(-1), value=-1)
            d_target_CQD = own_pull_CQD.neg_()
        else:
            terms = loss_terms(self._config, batch, (query_CQD * target_CQD).sum(-1), scores_CQN)
            d_positives_CQ1 = terms.d_positives_CQ.unsqueeze(-1)
            d_query_CQD = torch.bmm(terms.d_negatives_CQN, negative_CND).mul_(terms.scale_CQ1)
            d_query_CQD.addcmul_(target_CQD, d_positives_CQ1)
            torch.bmm(terms.d_negatives_CQN.mT, query_CQD * terms.scale_CQ1, out=d_negative_CND)
            d_target_CQD = query_CQD * d_positives_CQ1

        d_as_source_CQD, d_relation_CQD = decoder.query_backward(
            source_CQD, relation_CQD, query_CQD, d_query_CQD
        )
        torch.add(d_as_source_CQD, swap_halves(d_target_CQD), out=d_source_CQD)
        return terms.losses_CQ.sum(), d_rows, d_relation_CQD

    def _by_autograd(
        self, batch: EdgeBatch, rows: Tensor, relation_CQD: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        decoder = self._decoder
        rows, relation_CQD = rows.requires_grad_(), relation_CQD.detach().requires_grad_()
        with torch.enable_grad():
            source_CQD, negative_CND = split_rows(batch, rows)
            positives_CQ = decoder.score(source_CQD, relation_CQD, swap_halves(source_CQD))
            scores_CQN = torch.stack(list(map(decoder.score_targets, source_CQD, relation_CQD, negative_CND)))
        terms = loss_terms(self._config, batch, positives_CQ.detach(), scores_CQN.detach().clone())
        torch.autograd.backward(
            [positives_CQ, scores_CQN], [terms.d_positives_CQ, terms.d_negatives_CQN.mul_(terms.scale_CQ1)]
        )
        return terms.losses_CQ.sum(), _gradient_of(rows), _gradient_of(relation_CQD)


def relation_prediction(
    decoder: Decoder, entities_ED: Tensor, relations_RD: Tensor, batch: EdgeBatch, weight: float
) -> Gradients:
    """A softmax over all relations, given each query's source and target.

    The gradients are those of the batch's C * Q sources, and of the whole relation table.
    """
    shape = batch.relation_ids_CQ.shape
    source_CQD = entities_ED.index_select(0, batch.entity_ids[: shape.numel()]).unflatten(0, shape)
    source_CQD, relations_RD = source_CQD.detach().requires_grad_(), relations_RD.detach().requires_grad_()
    with torch.enable_grad():
        target_QD = swap_halves(source_CQD).flatten(0, 1)
        scores_QR = decoder.score_relations(source_CQD.flatten(0, 1), relations_RD, target_QD)
        losses_Q = torch.nn.functional.cross_entropy(
            scores_QR, batch.relation_ids_CQ.flatten(), reduction="none"
        )
        loss = weight * (losses_Q * batch.weights_CQ.flatten()).sum()
        loss.backward()
    return Gradients(loss.detach(), _gradient_of(source_CQD).flatten(0, 1), _gradient_of(relations_RD))


def split_rows(batch: EdgeBatch, rows: Tensor) -> tuple[Tensor, Tensor]:
    """View rows that follow `batch.entity_ids` as sources [C, Q, D] and negatives [C, N, D]."""
    queries = batch.relation_ids_CQ.shape
    sources, negatives = rows[: queries.numel()], rows[queries.numel() :]
    return sources.unflatten(0, queries), negatives.unflatten(0, batch.log_weights_CN.shape)


def swap_halves(rows_CQD: Tensor) -> Tensor:
    """Turn the queries' sources into their targets, or back."""
    return rows_CQD.roll(rows_CQD.shape[1] // 2, dims=1)


def _add_n3(gradient: Tensor, vectors: Tensor, weights: Tensor, decoder: Decoder) -> None:
    """Add `weights * |x| * x`, where |x| is the modulus of a complex number's pair."""
    if decoder.is_complex:
        squares = vectors * vectors
        # Several times faster than abs() of a complex tensor, which guards against overflow.
        moduli = (squares[..., 0::2] + squares[..., 1::2]).sqrt_().mul_(weights)
        gradient.addcmul_(vectors, torch.view_as_real(torch.complex(moduli, moduli)).flatten(-2))
    else:
        gradient.addcmul_(vectors, vectors.abs().mul_(weights))


def _root(squares: Tensor) -> Tensor:
    return squares.clamp_min_(MIN_SQUARED_DISTANCE).sqrt_()


def _gradient_of(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
