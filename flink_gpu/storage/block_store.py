"""The block store: the persisted tables in one folder. docs/persist.md gives the format."""

from __future__ import annotations

import hashlib
import re
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from flink_gpu.checks import check_text
from flink_gpu.errors import StorageError
from flink_gpu.runtime.types import Schema
from flink_gpu.storage import blocks
from flink_gpu.storage.blocks import BLOCK_FILE, GENERATION, Block
from flink_gpu.storage.folders import DamagedError, Folder, MissingFileError
from flink_gpu.storage.leases import Lease
from flink_gpu.storage.manifests import FORMAT, Manifest
from flink_gpu.storage.paths import AnyPath, RemotePath
from flink_gpu.storage.versions import DROPPED, Newest, VersionLog

MANIFEST = "manifest.json"
OPEN = "open"
_POINTER = re.compile(r"[0-9a-f]{32}\.json")


class NoTableError(StorageError):
    """No table has the name, or a version has been removed."""


@dataclass(frozen=True)
class Snapshot:
    """A version, which stays readable until its lease is released."""

    manifest: Manifest
    lease: Lease

    def __enter__(self) -> Manifest:
        return self.manifest

    def __exit__(self, *failure: object) -> None:
        self.lease.__exit__(*failure)


def check_name(name: object) -> str:
    return check_text(name, "A persisted table's name")


def hash_of(name: str) -> str:
    """Names are hashed, so that no name is ever a path."""
    return hashlib.sha256(check_name(name).encode("utf-8", "surrogatepass")).hexdigest()[:32]


def new_generation(name: str | None, seed: str | None = None) -> str:
    """The id of a generation of the table `name`. Equal seeds give equal ids."""
    own = uuid.uuid4().hex if seed is None else hash_of(seed)
    return own if name is None else f"{hash_of(name)}-{own}"


class BlockStore:
    """The tables under one root: `generations/` of files, `names/` with their `versions/`, and `leases/`."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.top = Folder.at(root)
        self.generations = self.top / "generations"
        self.leases = self.top / "leases"
        self._names = self.top / "names"

    def folder(self, generation: str) -> Folder:
        if not GENERATION.fullmatch(generation):
            raise StorageError(f"{generation!r} is not a generation of a persisted table.")
        return self.generations / generation

    def path_of(self, generation: str) -> AnyPath:
        """`folder`, for code that also takes the user's own paths."""
        folder = self.folder(generation)
        return Path(folder.path) if folder.is_local else RemotePath(self.root, folder.path)

    def log(self, name_hash: str) -> VersionLog:
        return VersionLog(self.top / "versions" / name_hash)

    def begin(self, name: str | None = None, seed: str | None = None) -> Lease:
        """Open a generation. It is deleted with its last lease, but for what a version of `name` uses."""
        if name is not None:
            self._register(name)
        lease = Lease(self.leases, new_generation(name, seed))
        with lease.released_on_failure():
            self.folder(lease.generation).create()
            self.folder(lease.generation).touch(OPEN)
            if name is not None:
                self.generations.sync()
        return lease

    def require_open(self, generation: str) -> None:
        """Check that a generation that the client opened is visible from this machine."""
        if not self.folder(generation).has(OPEN):
            raise self.invisible()

    def write_block(self, generation: str, batch: pa.RecordBatch) -> Block:
        return blocks.write_block(self.folder(generation), generation, batch, durable="-" in generation)

    def read_columns(self, block: Block, schema: Schema) -> dict[str, pa.Array]:
        return blocks.read_columns(self.folder(block.generation), block, schema)

    def has_all(self, listed: Iterable[Block]) -> bool:
        listed = list(listed)
        files = {each: self.folder(each).entries() for each in {block.generation for block in listed}}
        found = (files[block.generation].get(block.file) for block in listed)
        return all(info and info.size == block.bytes for info, block in zip(found, listed, strict=True))

    def commit(self, generation: str, schema: Schema, level: str, written: Iterable[Block]) -> Manifest:
        """Make a table without a name of a generation's blocks, and drop those of failed attempts."""
        manifest = Manifest(self.root, generation, schema, level, list(written), time.time())
        if not self.has_all(manifest.blocks):
            raise self.invisible()
        self.write_manifest(manifest)
        folder = self.folder(generation)
        for stray in set(folder.names()) - {block.file for block in manifest.blocks}:
            if BLOCK_FILE.fullmatch(stray):
                folder.delete_file(stray)
        return manifest

    def write_manifest(self, manifest: Manifest) -> None:
        folder = self.folder(manifest.generation)
        folder.write_record(MANIFEST, manifest.to_json(), durable=manifest.version > 0)

    def manifest(self, generation: str) -> Manifest:
        folder = self.folder(generation)
        try:
            record = folder.read_record(MANIFEST, FORMAT)
        except MissingFileError:
            raise self.invisible() from None
        try:
            return Manifest.from_json(self.root, generation, record)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            raise folder.damaged(MANIFEST) from None

    def snapshot(self, generation: str, grace: float = 0) -> Snapshot:
        """A version that someone else keeps for now."""
        if not self.folder(generation).has(MANIFEST):
            raise self.invisible()
        return self._opened(Lease(self.leases, generation, grace))

    def head(self, name: str) -> Newest:
        """The name's newest version, whose generation is `DROPPED` if there is no table."""
        name_hash = hash_of(name)
        if (head := self.log(name_hash).settled()) is not None:
            return head
        try:
            _, generation = self._read_pointer(f"{name_hash}.json")
        except MissingFileError:
            return Newest(0, DROPPED)
        # The name may have been registered just now.
        head = self.log(name_hash).settled() if generation is None else Newest(0, generation)
        if head is None:
            raise StorageError(f"The versions of {name!r} cannot be listed in {self.top.path}.")
        return head

    def current(self, name: str, grace: float = 0) -> tuple[int, Snapshot | None]:
        """The number of the name's newest version, and its table if it has one."""
        head = self.head(name)
        while head.generation != DROPPED:
            lease = Lease(self.leases, head.generation, grace)
            with lease.released_on_failure():
                before, head = head, self.head(name)
            # Unchanged, the head proves that the lease came before any deletion.
            if head.generation == before.generation:
                return head.version, self._opened(lease)
            lease.release()
        return head.version, None

    def resolve(self, name: str, grace: float = 0) -> Snapshot:
        if (snapshot := self.current(name, grace)[1]) is None:
            raise self._unknown(name)
        return snapshot

    def registered(self) -> dict[str, str | None]:
        """Every name that was ever written, with its generation where it is still of format 1."""
        files = filter(_POINTER.fullmatch, self._names.names())
        return dict(sorted(map(self._read_pointer, files), key=lambda pointer: pointer[0]))

    def names(self) -> list[str]:
        return [name for name in self.registered() if self.head(name).generation != DROPPED]

    def drop(self, name: str, *, only_generation: str | None = None) -> None:
        """Remove a name's table. With `only_generation`, one that has moved on or gone is left alone."""
        head = self.head(name)
        if head.generation == DROPPED and only_generation is None:
            raise self._unknown(name)
        while head.generation != DROPPED and only_generation in (None, head.generation):
            self._register(name)
            if self.log(hash_of(name)).propose(head.version + 1, DROPPED):
                return
            head = self.head(name)

    def invisible(self) -> NoTableError:
        return NoTableError(
            f"A table's files are not in {self.top.path}: the folder is not shared, or the table was "
            "removed. On a cluster, set gpu.persist.dir to a folder that the client and every TaskManager "
            "share, or to an s3:// or hdfs:// URI."
        )

    def _opened(self, lease: Lease) -> Snapshot:
        with lease.released_on_failure():
            return Snapshot(self.manifest(lease.generation), lease)

    def _register(self, name: str) -> None:
        """Give the name a log. A release that only knows format 1 then refuses it, and deletes nothing."""
        file = f"{hash_of(name)}.json"
        try:
            first = self._read_pointer(file)[1]
        except (MissingFileError, DamagedError):
            first = DROPPED
        if first is not None:
            self.log(hash_of(name)).start(first)
            self._names.create()
            self._names.write_record(file, {"format": FORMAT, "name": name}, durable=True)

    def _read_pointer(self, file: str) -> tuple[str, str | None]:
        pointer = self._names.read_record(file, FORMAT)
        name, generation = pointer.get("name"), pointer.get("generation")
        is_sound = pointer["format"] > 1 or (isinstance(generation, str) and GENERATION.fullmatch(generation))
        if not (is_sound and isinstance(name, str) and name and file == f"{hash_of(name)}.json"):
            raise self._names.damaged(file)
        return name, generation if pointer["format"] <= 1 else None

    def _unknown(self, name: str) -> NoTableError:
        return NoTableError(
            f"No table named {name!r} is persisted in {self.top.path}. `flink-gpu cache list` shows "
            "the names, and gpu.persist.dir chooses the folder."
        )
