"""Working out a table's blocks after a change. Old blocks stay as they are, but for their deleted rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from flink_gpu.errors import ConflictError, DataError
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.blocks import HIDDEN, REMOVES, ROW_ID, Block, bounds_of
from flink_gpu.storage.cache import BlockCache
from flink_gpu.storage.key_search import Keys, find
from flink_gpu.storage.manifests import Manifest
from flink_gpu.storage.runs import OpenBlock
from flink_gpu.storage.table_rows import StoredRows
from flink_gpu.storage.targets import Target, allows_more_nulls, breaks_not_null
from flink_gpu.storage.writing import BlockWriter


class BlockRows:
    """The written rows of some blocks, numbered end to end."""

    def __init__(self, table: Manifest, blocks: Sequence[Block], cache: BlockCache) -> None:
        self.blocks = list(blocks)
        self._table = replace(table, blocks=self.blocks)
        self._cache = cache
        self.spans = list(pairwise([0, *accumulate(block.written for block in blocks)]))

    def of_block(self, index: int, name: str) -> pa.Array:
        return OpenBlock(self._table, self._cache, index).written(name)

    def columns(self, names: Sequence[str]) -> list[pa.ChunkedArray]:
        types, indices = HIDDEN | self._table.schema, range(len(self.blocks))
        return [pa.chunked_array([self.of_block(at, n) for at in indices], types[n].arrow) for n in names]

    def alive(self) -> np.ndarray:
        return np.concatenate([np.ones(0, bool), *(block.alive() for block in self.blocks)])

    def take(self, name: str, positions: np.ndarray) -> pa.Array:
        """A column's values, with NULL for -1. Only one block's column is in memory at a time."""
        return StoredRows(self._table, self._cache).with_deleted_rows().take(name, positions)

    def keeping(self, alive: np.ndarray) -> list[Block]:
        """The blocks with these rows, which are among those that they had."""
        parts = zip(self.blocks, (alive[start:stop] for start, stop in self.spans), strict=True)
        return [block if own.sum() == block.rows else block.keeping(own) for block, own in parts]


class Merge:
    """One attempt to apply new blocks to a version.

    Args:
        table: The version, with the columns and key that it is to have. Its generation gets any new files.
    """

    def __init__(self, target: Target, table: Manifest, cache: BlockCache, block_bytes: int) -> None:
        self._target, self._table, self._cache, self._block_bytes = target, table, cache, block_bytes

    def blocks(self, new: Sequence[Block], *, had_key: bool) -> list[Block]:
        """The table's blocks with the new ones."""
        target, table = self._target, self._table
        old = list(table.blocks)
        if table.key and old and not had_key:
            self._require_keys(self._rows(old), "has")
        identity = (ROW_ID,) if target.mode == "modify" else table.key
        if identity and new:
            old, new = self._replacing(old, self._rows(new), identity)
        self.check_values(new)
        if target.mode == "modify" and new and not target.schema.keys().isdisjoint(table.key):
            self._require_new_keys(old, self._rows(new))
        first_ids = accumulate((block.written for block in new), initial=table.next_id)
        return [*old, *(replace(block, first_id=first) for block, first in zip(new, first_ids, strict=False))]

    def check_values(self, new: Sequence[Block], *, only_given: bool = False) -> None:
        """Refuse a NULL that the table's types forbid."""
        given, rows = self._target.schema, self._rows(new)
        for name, type_ in self._table.schema.items():
            if not (allows_more_nulls(given[name], type_) if name in given else not only_given):
                continue
            for index in range(len(new)) if name in given or not type_.nullable else ():
                values = rows.of_block(index, name).filter(
                    pa.array(new[index].alive() & ~_removals(rows, index))
                )
                if breaks_not_null(values, type_):
                    raise DataError(
                        f"Column {name!r} of {self._target.name!r} is {type_.text}, but a row gives it NULL."
                        "\nFilter such rows out, or give them a value. The table is unchanged."
                    )

    def _replacing(
        self, old: list[Block], new: BlockRows, identity: Sequence[str]
    ) -> tuple[list[Block], list[Block]]:
        """The old blocks without the rows that `new` names, and the new without those it names again."""
        keys, mode = new.columns(identity), self._target.mode
        count = len(keys[0])
        firsts, lasts = find(keys, keys), np.zeros(count, np.int64)
        np.maximum.at(lasts, firsts, np.arange(count))
        removes = np.concatenate([_removals(new, index) for index in range(len(new.blocks))])
        alive = (lasts[firsts] == np.arange(count)) & ~removes

        near, named, is_alive = self._look_up(old, identity, keys)
        hits = np.flatnonzero(named >= 0)
        if mode in ("replace", "append") and not (alive.all() and not len(hits)):
            raise self._repeated(keys, int(named[hits[0]] if len(hits) else alive.argmin()), "would have")
        if mode == "modify" and len(hits) < len(np.unique(firsts)):
            raise ConflictError(
                f"Another writer changed rows of {self._target.name!r} while this statement ran. Nothing "
                "was updated or deleted. Run the statement again."
            )
        is_alive[hits] = False
        changed = {block.file: block for block in near.keeping(is_alive)}
        sources = np.full(count, -1)
        sources[named[hits]] = hits
        sources[firsts[removes]] = -1  # A row that was deleted in between has nothing to pass on.
        old = [block for each in old if (block := changed.get(each.file, each)).rows]
        return old, self._completed(new, alive, near, sources[firsts])

    def _look_up(
        self, old: list[Block], names: Sequence[str], keys: Keys
    ) -> tuple[BlockRows, np.ndarray, np.ndarray]:
        """The blocks that may hold `keys`; where each of their live rows is in `keys`; and which are live."""
        bounds = [bounds_of(pa.concat_arrays(column.chunks)) for column in keys] if old else []
        near = self._rows(
            [b for b in old if all(b.may_hold(name, *own) for name, own in zip(names, bounds, strict=True))]
        )
        is_alive = near.alive()
        named = find(near.columns(names), keys) if near.blocks else np.zeros(0, np.int64)
        return near, np.where(is_alive, named, -1), is_alive

    def _completed(
        self, new: BlockRows, alive: np.ndarray, old: BlockRows, sources: np.ndarray
    ) -> list[Block]:
        """The new blocks, with what they lack of the rows that they replace, and without removals."""
        given, table = self._target.schema, self._table
        lacking = [name for name in table.schema if name not in given]
        writer = BlockWriter(BlockStore(table.root), table.generation, self._block_bytes, self._cache)
        # With the values that they inherit, few new rows may make a large block.
        step = max(1, self._block_bytes * len(old.alive()) // max(1, sum(b.bytes for b in old.blocks)))
        blocks = []
        for index, (block, (start, stop)) in enumerate(zip(new.keeping(alive), new.spans, strict=True)):
            own = np.flatnonzero(alive[start:stop])
            inherited = lacking if (sources[start + own] >= 0).any() else []
            if not (inherited or self._target.mode == "modify" or _removals(new, index).any()):
                blocks += [block] * bool(block.rows)
                continue
            values = {name: new.of_block(index, name) for name in given if len(own)}
            for part in np.split(own, range(step, len(own), step) if inherited else []) if len(own) else ():
                columns = {name: array.take(part) for name, array in values.items()}
                columns |= {name: old.take(name, sources[start + part]) for name in inherited}
                writer.write(pa.record_batch(columns))
            blocks += writer.flush()
        return blocks

    def _require_keys(self, rows: BlockRows, verb: str) -> Keys:
        """The keys of the live rows, which must be complete and distinct."""
        alive = rows.alive()
        keys = [column.filter(pa.array(alive)) for column in rows.columns(self._table.key)]
        for name, column in zip(self._table.key, keys, strict=True):
            if column.null_count:
                raise DataError(
                    f"{self._target.name!r} {verb} NULL in the column {name!r}, so that cannot be its key."
                    "\nChoose another key, or filter those rows out. The table is unchanged."
                )
        if (repeats := find(keys, keys) != np.arange(len(keys[0]))).any():
            raise self._repeated(keys, int(repeats.argmax()), verb)
        return keys

    def _require_new_keys(self, old: list[Block], new: BlockRows) -> None:
        keys = self._require_keys(new, "would have")
        named = self._look_up(old, self._table.key, keys)[1]
        if (named >= 0).any():
            raise self._repeated(keys, int(named.max()), "would have")

    def _repeated(self, keys: Keys, row: int, verb: str) -> DataError:
        values = ", ".join(
            f"{n} = {column[row].as_py()!r}" for n, column in zip(self._table.key, keys, strict=True)
        )
        advice = "Remove the repeats" + (", or use mode='upsert'" if self._target.mode == "append" else "")
        return DataError(
            f"{self._target.name!r} {verb} several rows with {values}, but that is its key.\n"
            f"{advice}. The table is unchanged."
        )

    def _rows(self, blocks: Sequence[Block]) -> BlockRows:
        return BlockRows(self._table, blocks, self._cache)


def _removals(rows: BlockRows, index: int) -> np.ndarray:
    piece = rows.blocks[index].piece(REMOVES)
    if piece is None or not piece.high:
        return np.zeros(rows.blocks[index].written, bool)
    return rows.of_block(index, REMOVES).to_numpy(zero_copy_only=False)
