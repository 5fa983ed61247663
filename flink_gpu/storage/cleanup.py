"""Deleting the files that no table, reader, writer or savepoint needs.

A listing that fails may look empty, as on HDFS. So nothing is deleted for being absent from one: a table's
files go only when its newest manifest has been read and does not list them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

from flink_gpu.errors import StorageError
from flink_gpu.storage.block_store import MANIFEST, OPEN, BlockStore, hash_of
from flink_gpu.storage.blocks import BLOCK_FILE, GENERATION
from flink_gpu.storage.leases import leased_generations
from flink_gpu.storage.manifests import FORMAT
from flink_gpu.storage.versions import DROPPED

_UNNAMED = ""
Files = frozenset[tuple[str, str]]


def collect(store: BlockStore) -> None:
    """Clean the whole folder, as far as it can be read."""
    _collect(store, None)


def collect_table(store: BlockStore, name: str | None) -> None:
    """Clean up after one name, or after the tables that have none."""
    _collect(store, _UNNAMED if name is None else hash_of(name))


def _collect(store: BlockStore, only: str | None) -> None:
    with suppress(StorageError):
        by_table = defaultdict(list)
        for generation in filter(GENERATION.fullmatch, store.generations.names()):
            if only in (None, table := generation.rpartition("-")[0]):
                by_table[table].append(generation)
        if not by_table:
            return
        # A writer goes from its lease to the head, and a reader from the head to its lease.
        leased = leased_generations(store.leases)
        heads = {table: _heads(store, table) for table in by_table if table != _UNNAMED}
        leased |= leased_generations(store.leases)
        for table, current in heads.items():
            with suppress(StorageError):
                if current is not None:
                    _collect_named(store, by_table[table], current, leased)
        of_format_1 = [
            each for each in by_table[_UNNAMED] if each not in leased and _delete_plain(store, each)
        ]
        if of_format_1 and only is None:
            _collect_format_1(store, of_format_1)


def _heads(store: BlockStore, table: str) -> set[str] | None:
    """The generations that are or may become the table's newest. None where that cannot be read."""
    with suppress(StorageError):
        if (head := store.log(table).look()) is not None:
            return {head.generation, *head.candidates} - {DROPPED}
    return None


def _collect_named(store: BlockStore, generations: list[str], heads: set[str], leased: set[str]) -> None:
    used: defaultdict[str, set[str]] = defaultdict(set)
    for generation, file in _files_used(store, heads, leased.intersection(generations)):
        used[generation].add(file)
    files = {each: set(store.folder(each).names()) - used[each] for each in set(generations) - leased}
    # Manifests go first, so that none is left that lists a deleted block.
    for generation, unused in files.items():
        if MANIFEST in unused:
            store.folder(generation).delete_file(MANIFEST)
    for generation, unused in files.items():
        if not used[generation]:
            store.folder(generation).delete()
            continue
        for file in unused - {OPEN, MANIFEST}:
            store.folder(generation).delete_file(file)


def _files_used(store: BlockStore, heads: Iterable[str], leased: Iterable[str]) -> Files:
    # A lease may be a writer's, whose generation has no manifest.
    versions = [*heads, *(each for each in leased if MANIFEST in _listing(store, each))]
    return frozenset().union(*(_files_of(store.root, generation) for generation in versions))


def _listing(store: BlockStore, generation: str) -> list[str]:
    folder = store.folder(generation)
    if not (files := folder.names()) and not folder.is_local:
        raise StorageError(f"{folder.path} cannot be listed.")
    return files


@lru_cache(maxsize=256)
def _files_of(root: str, generation: str) -> Files:
    blocks = BlockStore(root).manifest(generation).blocks
    return frozenset([(generation, MANIFEST), *((block.generation, block.file) for block in blocks)])


def _delete_plain(store: BlockStore, generation: str) -> bool:
    """Delete a generation without a lease, unless it is of format 1 and may have a name. Say if it is."""
    folder = store.folder(generation)
    with suppress(StorageError):
        files = _listing(store, generation)
        if MANIFEST in files and folder.read_record(MANIFEST, FORMAT)["format"] == 1:
            return True
        # The user's own folder may be named by a hash too.
        if not files or OPEN in files or any(map(BLOCK_FILE.fullmatch, files)):
            folder.delete()
    return False


def _collect_format_1(store: BlockStore, generations: list[str]) -> None:
    leased = leased_generations(store.leases)
    names, heads = store.registered(), set()
    for name, first in names.items():
        if (current := _heads(store, hash_of(name)) if first is None else {first}) is None:
            return
        heads |= current
    leased |= leased_generations(store.leases)
    used = leased | {generation for generation, _ in _files_used(store, heads, leased)}
    for generation in generations:
        if names and generation not in used:
            store.folder(generation).delete()
