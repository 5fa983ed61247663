"""Writes scalars as TensorBoard event files.

A file is a series of TFRecords, each an `Event` protocol buffer. Scalars need five of its fields, which
spares every user TensorBoard's own dependencies, and their limits on protobuf's version.
"""

from __future__ import annotations

import io
import secrets
import struct
import time
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np

from flink_gpu.storage.paths import AnyPath, RemotePath

_UPLOAD_SECONDS = 30.0


def _crc32c_table() -> list[int]:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * np.uint32(0x82F63B78)
    return table.tolist()


_CRC32C = _crc32c_table()


class EventFile:
    """A new event file in `folder`. TensorBoard shows all files of one folder as one run.

    Nothing can be appended on S3, so a remote folder gets a further file from time to time.
    """

    def __init__(self, folder: AnyPath) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._begin()

    def add(self, step: int, wall_time: float, values: Mapping[str, float]) -> None:
        with np.errstate(over="ignore"):
            summary = b"".join(
                _field(1, _field(1, name.encode()) + b"\x15" + np.array(value, "<f4").tobytes())
                for name, value in values.items()
            )
        self._write(wall_time, b"\x10" + _varint(step % 2**64) + _field(5, summary))
        self._has_values = True

    def flush(self) -> None:
        self._file.flush()
        if isinstance(self._path, RemotePath) and time.time() - self._begun >= _UPLOAD_SECONDS:
            self.close()
            self._begin()

    def close(self) -> None:
        if isinstance(self._path, RemotePath) and self._has_values:
            self._file.seek(0)
            self._path.upload(self._file)
        self._file.close()

    def _begin(self) -> None:
        self._begun, self._has_values = time.time(), False
        path = self._path = self._folder / f"events.out.tfevents.{self._begun:.6f}.{secrets.token_hex(4)}"
        self._file: BinaryIO = io.BytesIO() if isinstance(path, RemotePath) else path.open("xb")
        self._write(self._begun, _field(3, b"brain.Event:2"))

    def _write(self, wall_time: float, fields: bytes) -> None:
        event = b"\x09" + struct.pack("<d", wall_time) + fields
        length = struct.pack("<Q", len(event))
        self._file.write(length + _checksum(length) + event + _checksum(event))


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _checksum(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC32C[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
