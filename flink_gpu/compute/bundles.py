"""A small model as a description and safetensors files: in memory, or in a folder."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pickle import PickleBuffer
from typing import Any

import numpy as np
import pyarrow as pa

from flink_gpu.storage.part_folders import Contents, FolderKind
from flink_gpu.storage.paths import AnyPath

NETWORK_FORMAT = "flink-gpu-recommender"
ALS_FORMAT = "flink-gpu-als"
LINALG_FORMAT = "flink-gpu-linalg"

_OWN_FIELDS = ("format", "version", "files")


RECOMMENDERS = FolderKind(
    formats=(NETWORK_FORMAT, ALS_FORMAT), description="a recommender", writer="gpu.recommend"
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

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.files.values()))

    @property
    def kind(self) -> FolderKind:
        return LINALG if self.format == LINALG_FORMAT else RECOMMENDERS

    def __reduce__(self) -> tuple[Any, ...]:
        """As buffers, the files go into a large blob without being copied first."""
        files = {name: PickleBuffer(content) for name, content in self.files.items()}
        return _from_buffers, (self.format, self.description, files, self.source)

    def interpreting(self) -> AbstractContextManager[None]:
        return self.kind.interpreting(self.source)

    def write(self, folder: AnyPath) -> None:
        self.kind.at(folder).write({"format": self.format, **self.description}, self.files)

    @staticmethod
    def read(folder: AnyPath, kind: FolderKind = RECOMMENDERS) -> Bundle:
        """The folder's model, with every checksum checked."""

        def whole(contents: Contents) -> Bundle:
            description = {key: value for key, value in contents.manifest.items() if key not in _OWN_FIELDS}
            files = {name: contents.read_bytes(name) for name in contents.files}
            return Bundle(contents.manifest["format"], description, files, str(folder / kind.manifest))

        return kind.at(folder).read(whole)


def _from_buffers(format: str, description: Any, files: Mapping[str, memoryview], source: str) -> Bundle:
    return Bundle(format, description, {name: bytes(content) for name, content in files.items()}, source)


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
