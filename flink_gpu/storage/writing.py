"""Gathering rows into blocks."""

from __future__ import annotations

import pyarrow as pa

from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.blocks import Block
from flink_gpu.storage.cache import BlockCache, CacheKey


class BlockWriter:
    """Gathers rows into blocks of about `block_bytes`, and keeps what it writes in the host cache."""

    def __init__(
        self, store: BlockStore, generation: str, block_bytes: int, cache: BlockCache | None = None
    ) -> None:
        self._store, self._generation, self._block_bytes, self._cache = store, generation, block_bytes, cache
        self._gathered: list[pa.RecordBatch] = []
        self._gathered_bytes = 0
        self._written: list[Block] = []

    def write(self, batch: pa.RecordBatch) -> None:
        """Add rows. The batch must not change afterwards."""
        row_bytes = max(batch.nbytes / max(batch.num_rows, 1), 1)
        while batch.num_rows:
            part = batch.slice(0, int((self._block_bytes - self._gathered_bytes) / row_bytes) + 1)
            batch = batch.slice(part.num_rows)
            self._gathered.append(part)
            self._gathered_bytes += int(part.num_rows * row_bytes)
            if self._gathered_bytes >= self._block_bytes:
                self._write_block()

    def flush(self) -> list[Block]:
        """Write what is gathered, and return the blocks written since the last flush."""
        if self._gathered:
            self._write_block()
        written, self._written = self._written, []
        return written

    def discard(self) -> None:
        """Delete the blocks written since the last flush."""
        while self._written:
            self._store.folder(self._generation).delete_file(self._written.pop().file)

    def _write_block(self) -> None:
        names = self._gathered[0].schema.names
        arrays = [pa.concat_arrays([part.column(name) for part in self._gathered]) for name in names]
        self._gathered, self._gathered_bytes = [], 0
        block = self._store.write_block(self._generation, pa.RecordBatch.from_arrays(arrays, names))
        self._written.append(block)
        for name, array in zip(names, arrays, strict=True) if self._cache is not None else ():
            key = CacheKey(self._store.root, self._generation, block.file, name)
            self._cache.host.put(key, array, array.nbytes)  # type: ignore[union-attr]
