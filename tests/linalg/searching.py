"""The search, over plain tensors where the product has a persisted table."""

from flink_gpu.compute.linalg.corpus import Chunk, floats, prepare
from flink_gpu.compute.linalg.knn import Best


def nearest(queries, blocks, k, metric):
    best = Best(queries, k, metric)
    best.improve(chunks_of(blocks, metric, queries.device))
    return best.result()


def chunks_of(blocks, metric, device):
    terms, first_row = None, 0
    for block in filter(len, blocks):
        rows = floats(block.to(device))
        terms = prepare(rows, metric, terms)
        yield Chunk(rows, terms, first_row)
        first_row += len(block)
