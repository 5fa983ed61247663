"""A model as a description and safetensors files: in memory, in a folder, or as rows of a table.

In a folder, files are named by their checksum. Writing adds the new files, swaps `model.json`, and only
then removes the old ones, so a kill at any moment leaves the old model or the new.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from safetensors import SafetensorError

from flink_gpu.errors import StorageError
from flink_gpu.runtime.memory import is_out_of_memory
from flink_gpu.storage.paths import AnyPath
from flink_gpu.storage.replacing import is_named_by_digest, locked, read_while_replaced, sync, write_durably

MANIFEST = "model.json"
NETWORK_FORMAT = "flink-gpu-recommender"
ALS_FORMAT = "flink-gpu-als"
LINALG_FORMAT = "flink-gpu-linalg"
VERSION = 1

_FILE = re.compile(r"[a-z0-9-]{1,64}-[0-9a-f]{16}\.safetensors")
_PARTIAL = ".model.partial"
_CELL_BYTES = 8 << 20
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@dataclass(frozen=True)
class Family:
    """Formats that one `load` opens, and that may replace one another in a folder."""

    formats: tuple[str, ...]
    noun: str
    module: str


RECOMMENDERS = Family((NETWORK_FORMAT, ALS_FORMAT), "a recommender", "gpu.recommend")
LINALG = Family((LINALG_FORMAT,), "a k-means, PCA or least-squares model", "gpu.linalg")


@dataclass(frozen=True)
class Bundle:
    format: str
    description: Mapping[str, Any]
    files: Mapping[str, bytes]
    source: str = "The model"
    """What errors call it."""

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.files.values()))

    def to_arrow(self) -> pa.Table:
        head = json.dumps([self.format, self.description]).encode()
        cells = [
            pa.record_batch({"name": [name], "content": [content[start : start + _CELL_BYTES]]})
            for name, content in {MANIFEST: head, **self.files}.items()
            for start in range(0, len(content), _CELL_BYTES)
        ]
        return pa.Table.from_batches(cells)

    @staticmethod
    def from_arrow(table: pa.Table) -> Bundle:
        cells: dict[str, list[pa.Buffer]] = {}
        for name, content in zip(table["name"].to_pylist(), table["content"], strict=True):
            cells.setdefault(name, []).append(content.as_buffer())
        files = {name: b"".join(parts) for name, parts in cells.items()}
        kind, description = json.loads(files.pop(MANIFEST))
        return Bundle(kind, description, files)


def pack_values(key: str, values: pa.Array) -> dict[str, np.ndarray]:
    """Numbers or strings without NULLs, as arrays that safetensors can hold."""
    if not pa.types.is_string(values.type):
        return {key: values.to_numpy().copy()}
    _, bounds, text = values.buffers()
    offsets = np.frombuffer(bounds, np.int32, len(values) + 1, 4 * values.offset)
    characters = np.frombuffer(text or b"", np.uint8)[offsets[0] : offsets[-1]]
    return {key: characters.copy(), f"{key}.offsets": offsets - offsets[0]}


def unpack_values(key: str, arrays: Mapping[str, np.ndarray]) -> pa.Array:
    if f"{key}.offsets" not in arrays:
        return pa.array(arrays[key])
    offsets = arrays[f"{key}.offsets"].astype(np.int32)
    strings = pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(arrays[key]))
    strings.validate(full=True)
    return strings


@contextmanager
def understanding(source: object) -> Iterator[None]:
    """Report stored contents that make no sense as damage, whatever trips over them."""
    try:
        yield
    except (*_MALFORMED, SafetensorError, pa.ArrowException) as error:
        if is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        raise StorageError(
            f"{source} is damaged ({cause}). Restore it from a copy, or train again."
        ) from None


def prepare(folder: AnyPath, family: Family = RECOMMENDERS) -> None:
    """Make sure that `folder` can be written, and that doing so destroys nothing foreign."""
    with _writing(folder, family):
        (folder / _PARTIAL).touch()


def write(bundle: Bundle, folder: AnyPath) -> None:
    family = LINALG if bundle.format == LINALG_FORMAT else RECOMMENDERS
    with _writing(folder, family):
        files = {}
        try:
            for name, content in bundle.files.items():
                digest = hashlib.sha256(content).hexdigest()
                files[name] = {"name": f"{name}-{digest[:16]}.safetensors", "sha256": digest}
                write_durably(folder / files[name]["name"], content, _PARTIAL)
            sync(folder)
            manifest = {"format": bundle.format, "version": VERSION, **bundle.description, "files": files}
            write_durably(
                folder / MANIFEST, json.dumps(signed(manifest), indent=1).encode() + b"\n", _PARTIAL
            )
            sync(folder)
        finally:
            _remove_unlisted(folder, family)


def read(folder: AnyPath, family: Family = RECOMMENDERS) -> Bundle:
    """The folder's model, with every checksum checked."""
    return read_while_replaced(folder / MANIFEST, lambda: _read(folder, family))


def _read(folder: AnyPath, family: Family) -> Bundle:
    try:
        with locked(folder, fcntl.LOCK_SH):
            manifest = _read_manifest(folder / MANIFEST, family)
            with understanding(folder / MANIFEST):
                files = {name: _read_file(folder, entry) for name, entry in manifest.pop("files").items()}
    except OSError as error:
        raise StorageError(
            f"There is no model in {folder} ({Path(error.filename or str(folder)).name}: {error.strerror}). "
            "Pass the output folder of a finished run."
        ) from None
    return Bundle(manifest.pop("format"), manifest, files, str(folder / MANIFEST))


def signed(manifest: Mapping[str, Any]) -> dict[str, Any]:
    unsigned = {key: value for key, value in manifest.items() if key != "sha256"}
    return unsigned | {"sha256": hashlib.sha256(json.dumps(unsigned, sort_keys=True).encode()).hexdigest()}


def _read_manifest(path: AnyPath, family: Family) -> dict[str, Any]:
    with understanding(path):
        manifest = json.loads(path.read_bytes())
    if not isinstance(manifest, dict) or manifest.get("format") not in family.formats:
        raise StorageError(f"{path} is not {family.noun}. Pass a folder that {family.module} wrote.")
    if manifest.get("version") != VERSION:
        raise StorageError(
            f"{path} has format version {manifest.get('version')!r:.20}, and this release reads {VERSION}. "
            "Upgrade flink-gpu."
        )
    if signed(manifest)["sha256"] != manifest.pop("sha256", None):
        raise _damaged(path)
    del manifest["version"]
    return manifest


def _read_file(folder: AnyPath, entry: Mapping[str, Any]) -> bytes:
    if not _FILE.fullmatch(entry["name"]):
        raise _damaged(folder / MANIFEST)
    path = folder / entry["name"]
    if not path.is_file() or hashlib.sha256(content := path.read_bytes()).hexdigest() != entry["sha256"]:
        raise _damaged(path)
    return content


def _remove_unlisted(folder: AnyPath, family: Family) -> None:
    """Remove the files of an earlier model, or of a write that failed. A damaged model keeps them all."""
    with suppress(StorageError, *_MALFORMED):
        manifest = (
            _read_manifest(folder / MANIFEST, family) if (folder / MANIFEST).exists() else {"files": {}}
        )
        listed = {entry["name"] for entry in manifest["files"].values()}
        for path in folder.iterdir():
            if _FILE.fullmatch(path.name) and path.name not in listed and is_named_by_digest(path):
                path.unlink()


@contextmanager
def _writing(folder: AnyPath, family: Family) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, fcntl.LOCK_EX):
            held = (folder / MANIFEST).read_bytes() if (folder / MANIFEST).exists() else None
            if held is not None and not any(kind.encode() in held for kind in family.formats):
                raise StorageError(f"{folder / MANIFEST} is not {family.noun}. Choose another folder.")
            try:
                yield
            finally:
                (folder / _PARTIAL).unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(
            f"Cannot write the model to {folder}: {error.strerror}. Choose a writable folder with free space."
        ) from None


def _damaged(path: AnyPath) -> StorageError:
    return StorageError(f"{path} is missing or damaged. Restore it from a copy, or train again.")
