"""The CPU's twin of embedding_step.py: native/embedding_step.c around three BLAS products."""

from __future__ import annotations

import torch
from torch import Tensor

from flink_gpu.kernels import host

SOURCE = "embedding_step.c"
MODELS = ("dot", "distmult", "complex")
"""The decoders that the source covers, in the order of its enum. The loss is always the softmax."""


class HostStep:
    """Takes and returns what `FusedStep` does."""

    def __init__(self, kernels: host.HostModule, model: str, n3: float) -> None:
        self._call, self._model, self._n3 = kernels.call, MODELS.index(model), float(n3)
        self._scores_CQN = torch.empty(0, dtype=torch.float32)

    def __call__(
        self,
        entities_ED: Tensor,
        relations_RD: Tensor,
        entity_ids: Tensor,
        relation_ids_CQ: Tensor,
        weights_CQ: Tensor,
        log_weights_CN: Tensor,
        target_columns_CQ: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        assert entities_ED.dtype == weights_CQ.dtype == log_weights_CN.dtype == torch.float32
        (chunks, queries), negatives = relation_ids_CQ.shape, log_weights_CN.shape[1]
        count, dim = chunks * queries, entities_ED.shape[1]
        new = entities_ED.new_empty
        query_CQD = new(chunks, queries, dim)
        positives, d_positives, losses = new(count), new(count), new(count)
        d_rows, d_relations = new(len(entity_ids), dim), new(count, relations_RD.shape[1])
        # A matrix this large would otherwise be mapped afresh, page by page, in every step.
        scores_CQN = self._scores_CQN.resize_(chunks, queries, negatives)
        tables = (entities_ED, relations_RD, entity_ids, relation_ids_CQ)
        sizes = (count, queries, dim, self._model)

        self._call("gather_queries", *tables, query_CQD, positives, *sizes)
        negative_CND = entities_ED.index_select(0, entity_ids[count:]).view(chunks, negatives, dim)
        torch.bmm(query_CQD, negative_CND.mT, out=scores_CQN)
        self._call(
            "softmax_gradients",
            *(scores_CQN, positives, weights_CQ, log_weights_CN, target_columns_CQ),
            *(d_positives, losses),
            *(count, queries, negatives),
        )
        torch.bmm(scores_CQN, negative_CND, out=d_rows[:count].view_as(query_CQD))
        torch.bmm(scores_CQN.mT, query_CQD, out=d_rows[count:].view_as(negative_CND))
        self._call(
            "decoder_gradients",
            *tables,
            weights_CQ,
            query_CQD,
            d_positives,
            d_rows,
            d_relations,
            *sizes,
            self._n3,
        )
        return losses.sum(), d_rows, d_relations
