"""The fused score-and-select kernel: tensor-core scores go straight into one bit each."""

import torch
import triton
import triton.language as tl

WORD_BITS = 32
TILES = {"QUERY_TILE": 128, "CORPUS_TILE": 128, "WIDTH_TILE": 32}


@triton.jit
def mark_kernel(
    queries: tl.tensor,
    corpus: tl.tensor,
    floors: tl.tensor,
    slacks: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    norms: tl.tensor,
    words: tl.tensor,
    query_count: tl.tensor,
    corpus_count: tl.tensor,
    word_count: tl.tensor,
    WIDTH: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    CORPUS_TILE: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64) * QUERY_TILE + tl.arange(0, QUERY_TILE)
    row = tl.program_id(1).to(tl.int64) * CORPUS_TILE + tl.arange(0, CORPUS_TILE)
    is_query = query < query_count
    is_row = row < corpus_count

    dots = tl.zeros((QUERY_TILE, CORPUS_TILE), tl.float32)
    for start in range(0, WIDTH, WIDTH_TILE):
        column = start + tl.arange(0, WIDTH_TILE)
        is_column = column < WIDTH
        left = tl.load(
            queries + query[:, None] * WIDTH + column[None, :], is_query[:, None] & is_column[None, :], 0.0
        )
        right = tl.load(
            corpus + row[None, :] * WIDTH + column[:, None], is_row[None, :] & is_column[:, None], 0.0
        )
        dots = tl.dot(left, right, dots, input_precision="tf32")

    scores = dots * tl.load(scales + row, is_row, 0.0)[None, :] + tl.load(biases + row, is_row, 0.0)[None, :]
    scores += tl.load(slacks + query, is_query, 0.0)[:, None] * tl.load(norms + row, is_row, 0.0)[None, :]
    passes = (scores > tl.load(floors + query, is_query, 0.0)[:, None]) & is_row[None, :]

    bits = passes.to(tl.int32) << (tl.arange(0, CORPUS_TILE) % 32)[None, :]
    packed = tl.sum(tl.reshape(bits, (QUERY_TILE, CORPUS_TILE // 32, 32)), axis=2)
    word = tl.program_id(1) * (CORPUS_TILE // 32) + tl.arange(0, CORPUS_TILE // 32)
    is_word = word < word_count
    tl.store(
        words + query[:, None] * word_count + word[None, :], packed, is_query[:, None] & is_word[None, :]
    )


def mark(queries: torch.Tensor, corpus: torch.Tensor, *vectors: torch.Tensor) -> torch.Tensor:
    """Return int32 words, a row per query, whose bit j says that corpus row j may beat the query's floor.

    `vectors` are the floors and slacks of the queries, then the scales, biases and norms of the corpus.
    """
    word_count = triton.cdiv(len(corpus), WORD_BITS)
    words = torch.empty((len(queries), word_count), dtype=torch.int32, device=queries.device)
    grid = (triton.cdiv(len(queries), TILES["QUERY_TILE"]), triton.cdiv(len(corpus), TILES["CORPUS_TILE"]))
    operands = [tensor.contiguous() for tensor in (queries, corpus, *vectors)]
    with torch.cuda.device_of(queries):
        mark_kernel[grid](
            *operands,
            words,
            len(queries),
            len(corpus),
            word_count,
            WIDTH=queries.shape[1],
            num_warps=8,
            num_stages=2,
            **TILES,
        )
    return words
