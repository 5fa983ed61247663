"""The gradients of one embedding batch: four Triton kernels around three cuBLAS products.

    gather queries ─┐
                    ├─ scores ─ loss and its gradient ─┬─ queries' gradient ─ decoder backward and N3
    gather negatives┘                                  └─ negatives' gradient

The reference is compute/embeddings/gradients.py, and `Batch` in sampling.py beside it describes the
layout. Importing this module needs Triton.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from flink_gpu.kernels.precision import product_error

_TILE_ELEMENTS = 1024
_LOWEST = tl.constexpr(-1e37)
_MIN_SQUARED_DISTANCE = tl.constexpr(1e-12)


@triton.jit
def _tile_rows(ROWS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)


@triton.jit
def _mirrors(rows: tl.tensor, queries: tl.tensor) -> tl.tensor:
    """The same edges in the other direction."""
    return rows - rows % queries + (rows + queries // 2) % queries


@triton.jit
def _multiply(
    left: tl.tensor, right: tl.tensor, SIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """A product of interleaved complex tiles. SIGN -1 conjugates the right one."""
    a, b = tl.split(tl.reshape(left, (ROWS, BLOCK // 2, 2)))
    c, d = tl.split(tl.reshape(right, (ROWS, BLOCK // 2, 2)))
    return tl.reshape(tl.join(a * c - SIGN * b * d, b * c + SIGN * a * d), (ROWS, BLOCK))


@triton.jit
def _magnitude(vectors: tl.tensor, MODEL: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    if MODEL == "complex" or MODEL == "rotate":
        real, imaginary = tl.split(tl.reshape(vectors, (ROWS, BLOCK // 2, 2)))
        modulus = tl.sqrt(real * real + imaginary * imaginary)
        magnitude = tl.reshape(tl.join(modulus, modulus), (ROWS, BLOCK))
    else:
        magnitude = tl.abs(vectors)
    return magnitude


@triton.jit
def _load_relations(
    table: tl.tensor,
    ids: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    MODEL: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Relations as the tiles that are added to, or multiplied with, their sources."""
    if MODEL == "dot":
        relations = tl.where(mask, 1.0, 0.0)
    elif MODEL == "rotate":
        angles = tl.load(table + ids[:, None] * (DIM // 2) + columns // 2, mask, other=0.0)
        relations = tl.where(columns % 2 == 0, tl.cos(angles), tl.sin(angles))
    else:
        relations = tl.load(table + ids[:, None] * DIM + columns, mask, other=0.0)
    return relations


@triton.jit
def _query(
    source: tl.tensor, relation: tl.tensor, MODEL: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    if MODEL == "complex" or MODEL == "rotate":
        query = _multiply(source, relation, 1, ROWS, BLOCK)
    elif MODEL == "transe":
        query = source + relation
    else:
        query = source * relation
    return query


@triton.jit(do_not_specialize=["count", "queries"])
def gather_queries(
    entities: tl.tensor,
    relations: tl.tensor,
    entity_ids: tl.tensor,
    relation_ids: tl.tensor,
    out_queries: tl.tensor,
    out_positives: tl.tensor,
    out_norms: tl.tensor,
    count: tl.tensor,
    queries: tl.tensor,
    MODEL: tl.constexpr,
    DISTANCE: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write each query's vector, its own target's score, and its squared norm."""
    rows = _tile_rows(ROWS)
    live = rows < count
    source_ids = tl.load(entity_ids + rows, live, other=0)
    target_ids = tl.load(entity_ids + _mirrors(rows, queries), live, other=0)
    own_relation_ids = tl.load(relation_ids + rows, live, other=0)
    positives = tl.zeros((ROWS,), tl.float32)
    norms = tl.zeros((ROWS,), tl.float32)
    for start in range(0, DIM, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        mask = live[:, None] & (columns < DIM)
        source = tl.load(entities + source_ids[:, None] * DIM + columns, mask, other=0.0)
        target = tl.load(entities + target_ids[:, None] * DIM + columns, mask, other=0.0)
        relation = _load_relations(relations, own_relation_ids, columns, mask, MODEL, DIM)
        query = _query(source, relation, MODEL, ROWS, BLOCK)
        tl.store(out_queries + rows[:, None] * DIM + columns, query, mask)
        if DISTANCE:
            positives += tl.sum((query - target) * (query - target), 1)
            norms += tl.sum(query * query, 1)
        else:
            positives += tl.sum(query * target, 1)
    if DISTANCE:
        positives = -tl.sqrt(tl.maximum(positives, _MIN_SQUARED_DISTANCE))
        tl.store(out_norms + rows, norms, live)
    tl.store(out_positives + rows, positives, live)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["ids"])
def gather_negatives(
    entities: tl.tensor,
    ids: tl.tensor,
    out_negatives: tl.tensor,
    out_norms: tl.tensor,
    count: tl.tensor,
    DISTANCE: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = _tile_rows(ROWS)
    live = rows < count
    own_ids = tl.load(ids + rows, live, other=0)
    norms = tl.zeros((ROWS,), tl.float32)
    for start in range(0, DIM, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        mask = live[:, None] & (columns < DIM)
        vectors = tl.load(entities + own_ids[:, None] * DIM + columns, mask, other=0.0)
        tl.store(out_negatives + rows[:, None] * DIM + columns, vectors, mask)
        if DISTANCE:
            norms += tl.sum(vectors * vectors, 1)
    if DISTANCE:
        tl.store(out_norms + rows, norms, live)


@triton.jit
def _score_tile(
    products: tl.tensor,
    log_weights: tl.tensor,
    negative_norms: tl.tensor,
    query_norms: tl.tensor,
    rows: tl.tensor,
    chunks: tl.tensor,
    own_columns: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    temperature: tl.tensor,
    product_error: tl.tensor,
    DISTANCE: tl.constexpr,
    NEGATIVES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of negatives' scores, and the logits that share the loss among them."""
    scores = tl.load(products + rows[:, None] * NEGATIVES + columns, mask, other=0.0)
    in_chunk = chunks[:, None] * NEGATIVES + columns
    if DISTANCE:
        norms = tl.load(query_norms + rows[:, None] + 0 * columns, mask, other=1.0)
        norms += tl.load(negative_norms + in_chunk, mask, other=0.0)
        # A smaller distance is lost in the product's rounding, and its gradient would be noise over it.
        least = tl.maximum(product_error * norms, _MIN_SQUARED_DISTANCE)
        scores = -tl.sqrt(tl.maximum(norms - 2 * scores, least))
    counted = mask & (columns != own_columns[:, None])
    return scores, temperature * scores + tl.load(log_weights + in_chunk, counted, other=float("-inf"))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit(do_not_specialize=["count", "queries"])
def score_gradients(
    products: tl.tensor,
    positives: tl.tensor,
    query_norms: tl.tensor,
    negative_norms: tl.tensor,
    weights: tl.tensor,
    log_weights: tl.tensor,
    target_columns: tl.tensor,
    out_d_products: tl.tensor,
    out_d_positives: tl.tensor,
    out_pulls: tl.tensor,
    out_losses: tl.tensor,
    count: tl.tensor,
    queries: tl.tensor,
    margin: tl.tensor,
    temperature: tl.tensor,
    product_error: tl.tensor,
    LOSS: tl.constexpr,
    DISTANCE: tl.constexpr,
    NEGATIVES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write each query's loss and its scores' gradients: one pass to normalise, and one to write.

    For a distance, gradients are divided by that distance, and `out_pulls` gets their sum over negatives.
    """
    rows = _tile_rows(ROWS)
    live = rows < count
    chunks = rows // queries
    positive = tl.load(positives + rows, live, other=-1.0)
    weight = tl.load(weights + rows, live, other=0.0)
    own_columns = tl.load(target_columns + rows, live, other=-1)
    if LOSS == "softmax":
        peak = positive
        total = tl.full((ROWS,), 1.0, tl.float32)
    else:
        peak = tl.full((ROWS,), _LOWEST, tl.float32)
        total = tl.zeros((ROWS,), tl.float32)
    for start in range(0, NEGATIVES, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        mask = live[:, None] & (columns < NEGATIVES)
        scores, logits = _score_tile(
            products, log_weights, negative_norms, query_norms, rows, chunks, own_columns, columns, mask,
            temperature, product_error, DISTANCE, NEGATIVES,
        )  # fmt: skip
        higher = tl.maximum(peak, tl.max(logits, 1))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(logits - higher[:, None]), 1)
        peak = higher
    total = tl.where(total == 0, 1.0, total)

    loss = tl.zeros((ROWS,), tl.float32)
    pushed = tl.zeros((ROWS,), tl.float32)
    pulls = tl.zeros((ROWS,), tl.float32)
    for start in range(0, NEGATIVES, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        mask = live[:, None] & (columns < NEGATIVES)
        scores, logits = _score_tile(
            products, log_weights, negative_norms, query_norms, rows, chunks, own_columns, columns, mask,
            temperature, product_error, DISTANCE, NEGATIVES,
        )  # fmt: skip
        shares = tl.exp(logits - peak[:, None]) * (weight / total)[:, None]
        if LOSS == "margin":
            gaps = tl.maximum(scores + (margin - positive)[:, None], 0.0)
            loss += tl.sum(shares * gaps, 1)
            shares = tl.where(gaps > 0, shares, 0.0)
        elif LOSS == "logistic":
            loss += tl.sum(shares * _softplus(scores + margin), 1)
            shares *= tl.sigmoid(scores + margin)
        pushed += tl.sum(shares, 1)
        if DISTANCE:
            shares = shares / -scores
            pulls += tl.sum(shares, 1)
        tl.store(out_d_products + rows[:, None] * NEGATIVES + columns, shares, mask)

    d_positive = -pushed
    if LOSS == "softmax":
        loss = weight * (tl.log(total) + peak - positive)
    elif LOSS == "logistic":
        loss += weight * _softplus(-positive - margin)
        d_positive = -weight * tl.sigmoid(-positive - margin)
    if DISTANCE:
        d_positive = d_positive / -positive
        tl.store(out_pulls + rows, pulls, live)
    tl.store(out_d_positives + rows, d_positive, live)
    tl.store(out_losses + rows, loss, live)


@triton.jit(do_not_specialize=["count", "queries"])
def decoder_gradients(
    entities: tl.tensor,
    relations: tl.tensor,
    entity_ids: tl.tensor,
    relation_ids: tl.tensor,
    weights: tl.tensor,
    d_queries: tl.tensor,
    d_positives: tl.tensor,
    pulls: tl.tensor,
    out_d_sources: tl.tensor,
    out_d_relations: tl.tensor,
    count: tl.tensor,
    queries: tl.tensor,
    n3: tl.tensor,
    MODEL: tl.constexpr,
    DISTANCE: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the gradients of each query's relation, and of its source, which is also its mirror's target."""
    rows = _tile_rows(ROWS)
    live = rows < count
    mirrors = _mirrors(rows, queries)
    source_ids = tl.load(entity_ids + rows, live, other=0)
    target_ids = tl.load(entity_ids + mirrors, live, other=0)
    own_relation_ids = tl.load(relation_ids + rows, live, other=0)
    inverse_ids = tl.load(relation_ids + mirrors, live, other=0)
    d_positive = tl.load(d_positives + rows, live, other=0.0)[:, None]
    d_mirror = tl.load(d_positives + mirrors, live, other=0.0)[:, None]
    penalty = 3 * n3 * tl.load(weights + rows, live, other=0.0)[:, None]
    for start in range(0, DIM, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        mask = live[:, None] & (columns < DIM)
        places = rows[:, None] * DIM + columns
        source = tl.load(entities + source_ids[:, None] * DIM + columns, mask, other=0.0)
        target = tl.load(entities + target_ids[:, None] * DIM + columns, mask, other=0.0)
        relation = _load_relations(relations, own_relation_ids, columns, mask, MODEL, DIM)
        inverse = _load_relations(relations, inverse_ids, columns, mask, MODEL, DIM)
        query = _query(source, relation, MODEL, ROWS, BLOCK)
        mirror_query = _query(target, inverse, MODEL, ROWS, BLOCK)
        d_query = tl.load(d_queries + places, mask, other=0.0)
        if DISTANCE:
            d_query += d_positive * (target - query) - tl.load(pulls + rows, live, other=0.0)[:, None] * query
            d_source = d_mirror * (mirror_query - source)
        else:
            d_query += d_positive * target
            d_source = d_mirror * mirror_query

        if MODEL == "complex" or MODEL == "rotate":
            d_source += _multiply(d_query, relation, -1, ROWS, BLOCK)
        elif MODEL == "transe":
            d_source += d_query
        else:
            d_source += d_query * relation
        d_source += 2 * penalty * _magnitude(source, MODEL, ROWS, BLOCK) * source
        tl.store(out_d_sources + places, d_source, mask)

        if MODEL == "rotate":
            turned = _multiply(d_query, query, -1, ROWS, BLOCK)
            angles = rows[:, None] * (DIM // 2) + columns // 2
            tl.store(out_d_relations + angles, turned, mask & (columns % 2 == 1))
        elif MODEL != "dot":
            if MODEL == "complex":
                d_relation = _multiply(d_query, source, -1, ROWS, BLOCK)
            elif MODEL == "transe":
                d_relation = d_query
            else:
                d_relation = d_query * source
            d_relation += penalty * _magnitude(relation, MODEL, ROWS, BLOCK) * relation
            tl.store(out_d_relations + places, d_relation, mask)


@dataclass(frozen=True, kw_only=True)
class FusedStep:
    """The kernels of one configuration. `product_dtype` is what the matrix products read."""

    model: str
    loss: str
    margin: float
    temperature: float
    n3: float
    product_dtype: torch.dtype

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
        """Return the loss, and a gradient for each of `entity_ids` and of `relation_ids_CQ`."""
        (chunks, queries), negatives = relation_ids_CQ.shape, log_weights_CN.shape[1]
        count, dim = chunks * queries, entities_ED.shape[1]
        is_distance = self.model in ("transe", "rotate")
        vector_tile = {"DISTANCE": is_distance, "DIM": dim, **_tile(dim, widest=256)}
        score_tile = {"DISTANCE": is_distance, "NEGATIVES": negatives, **_tile(negatives, widest=1024)}
        query_grid = (triton.cdiv(count, vector_tile["ROWS"]),)
        new = entities_ED.new_empty
        positives, query_norms, d_positives, pulls, losses = (new(count) for _ in range(5))
        negative_norms = new(chunks * negatives)
        query_CQD = new((chunks, queries, dim), dtype=self.product_dtype)
        negative_CND = new((chunks, negatives, dim), dtype=self.product_dtype)
        d_products_CQN = new((chunks, queries, negatives), dtype=self.product_dtype)
        d_rows, d_relations = new(len(entity_ids), dim), new(count, relations_RD.shape[1])
        d_negative_CND = d_rows[count:].view(chunks, negatives, dim)
        tables = (entities_ED, relations_RD, entity_ids, relation_ids_CQ)

        gather_queries[query_grid](
            *tables, query_CQD, positives, query_norms, count, queries, MODEL=self.model, **vector_tile
        )
        gather_negatives[(triton.cdiv(chunks * negatives, vector_tile["ROWS"]),)](
            entities_ED, entity_ids[count:], negative_CND, negative_norms, chunks * negatives, **vector_tile
        )
        products_CQN = _product(query_CQD, negative_CND.mT, new(chunks, queries, negatives))
        score_gradients[(triton.cdiv(count, score_tile["ROWS"]),)](
            *(products_CQN, positives, query_norms, negative_norms),
            *(weights_CQ, log_weights_CN, target_columns_CQ),
            *(d_products_CQN, d_positives, pulls, losses),
            count,
            queries,
            self.margin,
            1.0 if self.loss == "softmax" else self.temperature,
            product_error(query_CQD),
            LOSS="logistic" if self.loss == "self_adversarial" else self.loss,
            **score_tile,
        )
        d_query_CQD = _product(d_products_CQN, negative_CND, new(chunks, queries, dim))
        _product(d_products_CQN.mT, query_CQD, d_negative_CND)
        if is_distance:
            pulls_CN1 = d_products_CQN.sum(1, dtype=torch.float32).unsqueeze(-1)
            d_negative_CND.addcmul_(negative_CND, pulls_CN1, value=-1)
        decoder_gradients[query_grid](
            *tables,
            *(weights_CQ, d_query_CQD, d_positives, pulls),
            *(d_rows, d_relations),
            count,
            queries,
            self.n3,
            MODEL=self.model,
            **vector_tile,
        )
        return losses.sum(), d_rows, d_relations


def _tile(width: int, widest: int) -> dict[str, int]:
    block = min(max(triton.next_power_of_2(width), 16), widest)
    return {"ROWS": _TILE_ELEMENTS // block, "BLOCK": block, "enable_fp_fusion": True}


def _product(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    """A batched product with a float32 result: scores rounded to bf16 would blur the softmax."""
    if left.dtype == torch.float32:
        return torch.bmm(left, right, out=out)
    return torch.bmm(left, right, out_dtype=torch.float32, out=out)
