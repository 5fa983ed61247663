"""Rewriting blocks that are small or have many deleted rows. The rows keep their order and their ids."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.blocks import ROW_ID, Block
from flink_gpu.storage.cache import BlockCache
from flink_gpu.storage.manifests import Manifest
from flink_gpu.storage.runs import OpenBlock
from flink_gpu.storage.writing import BlockWriter

# A search computes scores for deleted rows too.
_MOST_DELETED = 1 / 8
_SMALL_NEIGHBOURS = 8
# A commit pays for this many times the bytes that it changed, which keeps up with `_MOST_DELETED`.
_EFFORT = 8


class Rewrite(NamedTuple):
    old: Sequence[Block]
    new: Sequence[Block]


def choose(blocks: Sequence[Block], block_bytes: int, changed_bytes: int) -> list[list[Block]]:
    """Groups of neighbouring blocks to rewrite: all that are small, and the sparsest, as far as is due."""
    groups = list(_small_neighbours(blocks, block_bytes))
    taken = {block.file for group in groups for block in group}
    sparse = [b for b in blocks if b.file not in taken and b.written - b.rows > _MOST_DELETED * b.written]
    effort = _EFFORT * changed_bytes - sum(block.live_bytes for group in groups for block in group)
    for block in sorted(sparse, key=lambda block: block.rows / block.written):
        if groups and effort <= 0:
            break
        groups.append([block])
        effort -= block.live_bytes
    return groups


def _small_neighbours(blocks: Sequence[Block], block_bytes: int) -> Iterator[list[Block]]:
    for is_small, neighbours in groupby(blocks, lambda block: 2 * block.live_bytes < block_bytes):
        group = list(neighbours) if is_small else []
        size = sum(block.live_bytes for block in group)
        # A block is only merged into one several times its size, so a row is rewritten a few times in all.
        while group and size < block_bytes and 3 * group[0].live_bytes > size:
            size -= group.pop(0).live_bytes
        if len(group) >= _SMALL_NEIGHBOURS or size >= block_bytes:
            yield group


def rewrite(
    table: Manifest, old: list[Block], generation: str, block_bytes: int, cache: BlockCache
) -> Rewrite:
    names, source = [*table.schema, ROW_ID], replace(table, blocks=old)
    # With room for the ids, so that a full block stays one.
    block_bytes += 8 * max(block.rows for block in old) * (len(old) == 1)
    writer = BlockWriter(
        BlockStore(table.root), generation, block_bytes, None if table.level == "disk" else cache
    )
    for index in range(len(old)):
        block = OpenBlock(source, cache, index, names)
        writer.write(pa.record_batch([block.column(name) for name in names], names))
    return Rewrite(old, writer.flush())


def applied(blocks: Sequence[Block], rewrites: Sequence[Rewrite]) -> list[Block] | None:
    """A later version's blocks with the rewrites whose sources it still has. None if there is no such."""
    result, has_changed = list(blocks), False
    for old, new in rewrites:
        files = [block.file for block in result]
        start = files.index(old[0].file) if old[0].file in files else len(files)
        now = result[start : start + len(old)]
        if [block.file for block in now] != [block.file for block in old]:
            continue
        alive = np.concatenate(
            [after.alive()[before.alive()] for before, after in zip(old, now, strict=True)]
        )
        parts = np.split(alive, np.cumsum([block.written for block in new])[:-1])
        kept = [block.keeping(part) for block, part in zip(new, parts, strict=True) if part.any()]
        result[start : start + len(old)], has_changed = kept, True
    return result if has_changed else None
