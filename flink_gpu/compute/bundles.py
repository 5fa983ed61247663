"""A model as a description and safetensors files: in memory, or in a folder."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pickle import PickleBuffer
from typing import Any

import numpy as np
import pyarrow as pa

from flink_gpu.runtime.discovery import free_host_memory
from flink_gpu.storage.part_folders import Contents, Entry, FolderKind
from flink_gpu.storage.paths import AnyPath

NETWORK_FORMAT = "flink-gpu-recommender"
ALS_FORMAT = "flink-gpu-als"
LINALG_FORMAT = "flink-gpu-linalg"

TABLE_FILES = "tables-"
"""Begins the names of the files that make a recommender large."""
STREAM = "stream"
"""The entry of a recommender's description that says how far it has learned from a stream."""
_LARGEST_IN_MEMORY = 1 << 30
_OWN_FIELDS = ("format", "version", "files")


RECOMMENDERS = FolderKind(
    formats=(NETWORK_FORMAT, ALS_FORMAT), description="a recommender", writer="gpu.recommend", version=2
)
LINALG = FolderKind(
    formats=(LINALG_FORMAT,), description="a k-means, PCA or least-squares model", writer="gpu.linalg"
)


@dataclass(frozen=True)
class Bundle:
    format: str
    description: Mapping[str, Any]
    files: Mapping[str, bytes]
    source: str = "The model"
    """What errors call it."""
    folder: Contents | None = None
    """Where the tables' files stay, if they are too large to be among `files`."""
    revision: int = 1

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.files.values())) + sum(entry["bytes"] for entry in self.left_out.values())

    @property
    def left_out(self) -> dict[str, Entry]:
        listed = self.folder.files if self.folder else {}
        return {name: entry for name, entry in listed.items() if name not in self.files}

    @property
    def kind(self) -> FolderKind:
        return LINALG if self.format == LINALG_FORMAT else RECOMMENDERS

    def __reduce__(self) -> tuple[Any, ...]:
        """As buffers, the files go into a large blob without being copied first."""
        files = {name: PickleBuffer(content) for name, content in self.files.items()}
        return _from_buffers, (self.format, self.description, files, self.source, self.folder, self.revision)

    def interpreting(self) -> AbstractContextManager[None]:
        return self.kind.interpreting(self.source)

    def write(self, folder: AnyPath) -> None:
        (target := self.kind.at(folder)).prepare()
        with target.tidied_on_failure(), target.locked():
            if self.folder is not None:
                self.folder.check_sizes()
                target.link(self.folder.folder, self.left_out.values())
            files = {name: target.add(name, content) for name, content in self.files.items()}
            target.commit(self.manifest, files | self.left_out)

    @property
    def manifest(self) -> dict[str, Any]:
        # Only a network's format has a second version.
        return {
            "format": self.format,
            "version": 2 if self.format == NETWORK_FORMAT else 1,
            **self.description,
        }

    @staticmethod
    def read(folder: AnyPath, kind: FolderKind = RECOMMENDERS, in_memory: bool | None = None) -> Bundle:
        """The folder's model. Unless `in_memory` says, its tables are left out where they are large."""
        return kind.at(folder).read(lambda contents: Bundle.of(contents, in_memory))

    @staticmethod
    def of(contents: Contents, in_memory: bool | None = None) -> Bundle:
        """Every file that it reads has its checksum checked."""
        tables = {
            name: each["bytes"] for name, each in contents.files.items() if name.startswith(TABLE_FILES)
        }
        if STREAM in contents.manifest:  # Its files are soon replaced.
            in_memory = True
        elif in_memory is None:
            in_memory = not tables or sum(tables.values()) <= min(_LARGEST_IN_MEMORY, free_host_memory() // 8)
        if not in_memory:
            contents.check_sizes()
        description = {key: value for key, value in contents.manifest.items() if key not in _OWN_FIELDS}
        files = {
            name: contents.read_bytes(name) for name in contents.files if in_memory or name not in tables
        }
        source = str(contents.folder / RECOMMENDERS.manifest)
        return Bundle(
            contents.manifest["format"],
            description,
            files,
            source,
            None if in_memory else contents,
            contents.revision,
        )


def _from_buffers(format: str, description: Any, files: Mapping[str, memoryview], *rest: Any) -> Bundle:
    return Bundle(format, description, {name: bytes(content) for name, content in files.items()}, *rest)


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
