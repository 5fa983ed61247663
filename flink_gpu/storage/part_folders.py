"""A folder of checksummed parts under one manifest, replaced atomically. Models and graphs are stored so.

Parts are safetensors files that are named by their checksum and never change. Writing adds the new files,
swaps the manifest, and only then removes the old ones, so a kill at any moment leaves the old contents or
the new.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa
from safetensors import SafetensorError

from flink_gpu.errors import StorageError
from flink_gpu.runtime.memory import is_out_of_memory
from flink_gpu.storage import replacing
from flink_gpu.storage.folders import sync
from flink_gpu.storage.paths import AnyPath, RemotePath

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
Parts = dict[str, dict[str, "Tensor"]]
Entry = dict[str, Any]
"""A part's file: its `name`, its `sha256` and its `bytes`, which are 0 where a manifest omits them."""

_PART_FILE = re.compile(r"[a-z0-9-]+-[0-9a-f]{16}\.safetensors")
_MANIFESTS = {"model.json": "a model", "graph.json": "a preprocessed graph"}
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    StopIteration,
    TypeError,
    ValueError,
)


@dataclass(frozen=True, kw_only=True)
class FolderKind:
    """What a folder holds, and the words for it in errors. Its `formats` may replace one another."""

    formats: tuple[str, ...]
    description: str
    writer: str
    manifest: str = "model.json"
    version: int = 1
    noun: str = "model"
    repair: str = "Restore it from a copy, or train again."

    def at(self, path: AnyPath) -> PartFolder:
        return PartFolder(path, self)

    def damaged(self, file: object, cause: str = "") -> StorageError:
        return StorageError(f"{file} is missing or damaged{f' ({cause})' * bool(cause)}. {self.repair}")

    @contextmanager
    def interpreting(self, file: object) -> Iterator[None]:
        """Report stored contents that make no sense as damage, whatever trips over them."""
        try:
            yield
        except (*_MALFORMED, SafetensorError, pa.ArrowException) as error:
            if is_out_of_memory(error):
                raise
            raise self.damaged(file, f"{type(error).__name__}: {error}".splitlines()[0][:200]) from error

    @contextmanager
    def writing(self, folder: AnyPath) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise StorageError(
                f"Cannot write the {self.noun} to {folder}: {getattr(error, 'strerror', None) or error}. "
                "Choose a writable folder with free space. What was stored there is intact."
            ) from error

    def parse_manifest(self, folder: AnyPath) -> dict[str, Any]:
        """The manifest, if it is of this kind and of a known version. Its checksum is still to be checked."""
        path = folder / self.manifest
        try:
            content = path.read_bytes()
        except OSError as error:
            raise self.missing(folder, error) from error
        with self.interpreting(path):
            manifest = json.loads(content)
        if not isinstance(manifest, dict) or manifest.get("format") not in self.formats:
            raise StorageError(f"{path} is not {self.description}. Pass a folder that {self.writer} wrote.")
        if manifest.get("version") not in range(1, self.version + 1):
            raise StorageError(
                f"{path} has format version {manifest.get('version')!r:.20}, and this release reads up to "
                f"{self.version}. Upgrade flink-gpu."
            )
        return manifest

    def read_file(self, path: AnyPath, sha256: str) -> bytes:
        try:
            content = path.read_bytes()
        except OSError as error:
            raise self.damaged(path, error.strerror or str(error)) from None
        if hashlib.sha256(content).hexdigest() != sha256:
            raise self.damaged(path, "its checksum does not match")
        return content

    def missing(self, folder: AnyPath, error: OSError) -> StorageError:
        return StorageError(
            f"There is no {self.noun} in {folder} ({self.manifest}: {error.strerror}). "
            "Pass the output folder of a finished run."
        )


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class PartFolder:
    path: AnyPath
    kind: FolderKind

    def exists(self) -> bool:
        return (self.path / self.kind.manifest).exists()

    def prepare(self) -> None:
        """Make sure that the folder can be written, and that doing so destroys nothing foreign."""
        kind, manifest = self.kind, self.path / self.kind.manifest
        with kind.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            with self.locked():
                (trial := self.path / replacing.partial_name()).touch()
                trial.unlink(missing_ok=True)
            held = manifest.read_bytes() if manifest.exists() else None
        if held is not None and not any(format.encode() in held for format in kind.formats):
            raise StorageError(f"{manifest} is not {kind.description}. Move it, or choose another folder.")
        for name, other in _MANIFESTS.items():
            if name != kind.manifest and (self.path / name).exists():
                raise StorageError(f"{self.path} holds {other}. Give the {kind.noun} a folder of its own.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers, and readers that are opening the folder, waiting."""
        with self.kind.writing(self.path), replacing.locked(self.path, fcntl.LOCK_EX):
            yield

    def write(
        self, description: Mapping[str, Any], parts: Mapping[str, Mapping[str, Tensor] | bytes]
    ) -> None:
        self.prepare()
        with self.tidied_on_failure(), self.locked():
            self.commit(description, {name: self.add(name, part) for name, part in parts.items()})

    def add(self, name: str, part: Mapping[str, Tensor] | bytes) -> Entry:
        """Write a file, which counts once a manifest lists it. Several processes may do this at once."""
        with self.kind.writing(self.path), replacing.partial_for(self.path) as partial:
            if isinstance(part, bytes):
                partial.write_bytes(part)
            else:
                from safetensors.torch import save_file

                save_file({key: value.detach().cpu().contiguous() for key, value in part.items()}, partial)
                # safetensors creates private files; a model is as readable as its folder.
                partial.chmod(partial.parent.stat().st_mode & 0o666)
            digest, size = replacing.file_digest(partial), partial.stat().st_size
            replacing.put(partial, path := self.path / f"{name}-{digest[:16]}.safetensors", durable=True)
        return {"name": path.name, "bytes": size, "sha256": digest}

    def tensors(self, entry: Entry) -> dict[str, Tensor]:
        """A part that this run has added, mapped from its file."""
        from safetensors.torch import load_file

        with self.kind.writing(self.path), replacing.on_this_machine(self.path / entry["name"]) as path:
            return load_file(path)

    def link(self, source: AnyPath, entries: Iterable[Entry]) -> None:
        """Add files of the folder `source`, without a copy where the file system allows."""
        for name in (entry["name"] for entry in entries):
            with self.kind.writing(self.path):
                replacing.copy_file(source / name, self.path / name)

    def commit(self, description: Mapping[str, Any], files: Mapping[str, Entry]) -> None:
        """Make `files` the folder's contents."""
        with self.kind.writing(self.path):
            for path in (self.path / entry["name"] for entry in files.values()):
                if not path.is_file():
                    raise StorageError(
                        f"{path} was written, but is not there. Every worker must see the same folder, and "
                        "no other run may write to it."
                    )
            manifest = {"format": self.kind.formats[0], "version": self.kind.version, **description}
            manifest["files"], replaced = dict(files), self._listed()
            if replaced:
                manifest["revision"] = self.open().revision + 1
            text = json.dumps(manifest | {"sha256": json_digest(manifest)}, indent=1) + "\n"
            sync(self.path)
            replacing.write_durably(self.path / self.kind.manifest, text.encode())
            self.sweep({entry["name"] for entry in files.values()}, replaced or ())

    def sweep(self, kept: Collection[str] | None = None, own: Collection[str] = ()) -> None:
        """Remove what killed writers have left, and the parts other than `kept` or else those listed.

        A file that is named like a part may be the user's, so it is read first, unless it is in `own`.
        """
        kept = self._listed() if kept is None else kept
        for path in self.path.iterdir():
            # Parts stay beside a manifest that cannot be read, since they may be its own.
            is_spare = _PART_FILE.fullmatch(path.name) and kept is not None and path.name not in kept
            is_own = is_spare and (path.name in own or replacing.is_named_by_digest(path))
            if is_own or replacing.PARTIAL_FILE.fullmatch(path.name):
                path.unlink(missing_ok=True)

    @contextmanager
    def tidied_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with suppress(StorageError), self.locked():
                self.sweep()
            raise

    def open(self) -> Contents:
        return Contents(self.path, self.kind)

    def read(self, read: Callable[[Contents], T]) -> T:
        """`read` of one version of the folder, whatever a writer does meanwhile."""
        try:
            with replacing.locked(self.path, fcntl.LOCK_SH):
                return replacing.read_while_replaced(
                    self.path / self.kind.manifest, lambda: read(self.open())
                )
        except OSError as error:
            raise self.kind.missing(self.path, error) from error

    def _listed(self) -> set[str] | None:
        with suppress(StorageError):
            return {entry["name"] for entry in self.open().files.values()} if self.exists() else set()
        return None


class Contents:
    """A folder whose parts are read when they are asked for, each after a first check of its checksum.

    A remote part is downloaded once. Its copy has no name, and is gone with the last tensor that maps it.
    """

    def __init__(self, folder: AnyPath, kind: FolderKind) -> None:
        self.folder, self._kind = folder, kind
        self.manifest = manifest = kind.parse_manifest(folder)
        if manifest.pop("sha256", None) != json_digest(manifest):
            raise self.damaged()
        with self.interpreting():
            self.files: dict[str, Entry] = manifest["files"]
            self.revision = int(manifest.pop("revision", 1))
            """How often the folder has been written."""
            for entry in self.files.values():
                is_sized = isinstance(entry.setdefault("bytes", 0), int)
                if not (is_sized and _PART_FILE.fullmatch(entry["name"]) and entry["sha256"]):
                    raise self.damaged()
        self._checked: set[str] = set()
        self._downloaded: Parts = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_downloaded": {}}

    def read_bytes(self, name: str) -> bytes:
        return self._kind.read_file(self.folder / self.files[name]["name"], self.files[name]["sha256"])

    def part(self, name: str) -> dict[str, Tensor]:
        """Tensors that are mapped from the file, and take memory only where they are read."""
        from safetensors.torch import load_file

        if name not in self.files:
            raise self.damaged()
        if name in self._downloaded:
            return dict(self._downloaded[name])
        try:
            with replacing.on_this_machine(self.folder / self.files[name]["name"]) as path:
                if name not in self._checked and replacing.file_digest(path) != self.files[name]["sha256"]:
                    raise self.damaged(name)
                tensors = load_file(path)
        except (FileNotFoundError, IsADirectoryError, SafetensorError) as error:
            raise self.damaged(name) from error
        except OSError as error:
            if isinstance(self.folder, RemotePath):
                raise StorageError(
                    f"Cannot download {self.folder} to this machine: {error.strerror}. Free some space in "
                    "the temporary folder, or set TMPDIR to a larger one."
                ) from error
            raise StorageError(f"Cannot read {error.filename}: {error.strerror}. Check its path.") from error
        if isinstance(self.folder, RemotePath):
            self._downloaded[name] = dict(tensors)
        else:
            self._checked.add(name)
        return tensors

    def check_sizes(self) -> None:
        """Find missing and truncated files without reading any."""
        for name, entry in self.files.items():
            path = self.folder / entry["name"]
            if not path.is_file() or path.stat().st_size != entry["bytes"]:
                raise self.damaged(name)

    def damaged(self, part: str | None = None) -> StorageError:
        """The error for a part, or for the manifest."""
        return self._kind.damaged(self.folder / (self.files[part]["name"] if part else self._kind.manifest))

    def interpreting(self) -> AbstractContextManager[None]:
        """Blame the manifest for fields that are missing, or of the wrong type."""
        return self._kind.interpreting(self.folder / self._kind.manifest)
