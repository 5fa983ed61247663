"""What travels beside a plan: a function or its constants, pickled.

A small blob is a plain pickle. A large one is a file without a name, so that no crash leaves it behind.
Its arrays lie outside the pickle, where a worker maps them without a copy.
"""

from __future__ import annotations

import hashlib
import mmap
import os
import pickle
import struct
import tempfile
import weakref
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from flink_gpu.errors import StorageError
from flink_gpu.runtime import pickling

LARGE_BYTES = 1 << 20
_APART_BYTES = 16 << 10
_ALIGNMENT = 64
_NUMBER = struct.Struct("<q")


class LargeBlob:
    """A file of parts: their count, their sizes, and each at an aligned place. The first is the pickle."""

    def __init__(self, digest: str, descriptor: int) -> None:
        self.digest, self._descriptor = digest, descriptor
        weakref.finalize(self, os.close, descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        """The descriptor would mean another file in another process, or once this blob is gone."""
        return _file_of, ([bytes(part) for part in self.parts()],)

    @property
    def path(self) -> str:
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def parts(self) -> list[memoryview]:
        """Writing to them changes neither the file nor what another call has returned."""
        whole = memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_COPY))
        (count,) = _NUMBER.unpack_from(whole)
        sizes = whole[_NUMBER.size : (1 + count) * _NUMBER.size].cast("q").tolist()
        return [whole[start : start + size] for start, size in zip(_starts(sizes), sizes, strict=False)]


Blob = bytes | LargeBlob
_written: weakref.WeakValueDictionary[str, LargeBlob] = weakref.WeakValueDictionary()


def pack(value: object) -> Blob:
    """The value as it is now. Equal large values share one file."""
    apart: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= _APART_BYTES:
            apart.append(buffer.raw())
        return not is_large

    pickled = pickling.dumps(value, stays_inside)
    if len(pickled) + sum(part.nbytes for part in apart) >= LARGE_BYTES:
        return _file_of([pickled, *apart])
    return pickling.dumps(value) if apart else pickled


def unpack(blob: Blob) -> object:
    if isinstance(blob, bytes):
        return pickle.loads(blob)
    pickled, *apart = blob.parts()
    return pickle.loads(pickled, buffers=apart)


def contents_of(blob: Blob) -> bytes:
    """The bytes of a blob that was made of bytes, and not packed."""
    return blob if isinstance(blob, bytes) else bytes(blob.parts()[0])


def digest_of(blob: Blob) -> str:
    return hashlib.sha256(blob).hexdigest() if isinstance(blob, bytes) else blob.digest


def _starts(sizes: Sequence[int]) -> list[int]:
    spans = [(1 + len(sizes)) * _NUMBER.size, *sizes]
    return list(accumulate(-(-span // _ALIGNMENT) * _ALIGNMENT for span in spans))


def _file_of(parts: Sequence[memoryview | bytes]) -> LargeBlob:
    sizes = [len(part) for part in parts]
    header = b"".join(map(_NUMBER.pack, [len(sizes), *sizes]))
    hashing = hashlib.sha256(header)
    for part in parts:
        hashing.update(part)
    if (known := _written.get(digest := hashing.hexdigest())) is not None:
        return known
    try:
        with tempfile.TemporaryFile() as file:
            file.write(header)
            for start, part in zip(_starts(sizes), parts, strict=False):
                file.seek(start)
                file.write(part)
            file.flush()
            blob = _written[digest] = LargeBlob(digest, os.dup(file.fileno()))
    except OSError as failure:
        raise StorageError(
            f"A function's {sum(sizes):,} bytes of constants cannot be written to {tempfile.gettempdir()}: "
            f"{failure.strerror}. Free some space there, or set TMPDIR to another folder."
        ) from None
    return blob
