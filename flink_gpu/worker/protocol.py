"""Frames over a Unix socket: two little-endian sizes, a JSON header and a payload.

The Java side is `session/Channel.java`; docs/architecture.md lists the messages.
"""

from __future__ import annotations

import json
import os
import socket
import struct
import threading
from contextlib import suppress
from typing import Any

from flink_gpu import errors
from flink_gpu.errors import FlinkGpuError, WorkerError

Header = dict[str, Any]
Frame = tuple[Header, bytes]

SIZES = struct.Struct("<ii")
MAX_HEADER_BYTES = 64 << 20
_MOST_MESSAGE = 30_000
_CHUNK_BYTES = 1 << 16
_to_json = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode
_from_json = json.JSONDecoder().decode


def encode(header: Header, payload_bytes: int = 0) -> bytes:
    text = _to_json(header).encode()
    return SIZES.pack(len(text), payload_bytes) + text


def decode_sizes(prefix: bytes | bytearray) -> tuple[int, int]:
    header_bytes, payload_bytes = SIZES.unpack_from(prefix)
    if not 0 < header_bytes <= MAX_HEADER_BYTES or payload_bytes < 0:
        raise WorkerError("A frame has impossible sizes: the peer does not speak flink-gpu's protocol.")
    return header_bytes, payload_bytes


def decode_header(text: bytes | bytearray) -> Header:
    try:
        header = _from_json(text.decode())
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or not isinstance(header.get("type"), str):
        raise WorkerError("A frame has no readable header: the peer does not speak flink-gpu's protocol.")
    return header


def error_header(error: FlinkGpuError) -> Header:
    kind = next(cls.__name__ for cls in type(error).__mro__ if cls.__module__ == errors.__name__)
    header = {"type": "error", "kind": kind, "message": shortened(str(error), _MOST_MESSAGE)}
    return header | {key: value for key, value in vars(error).items() if key == "remedy"}


def with_remedy(error: FlinkGpuError, **changes: dict[str, Any]) -> FlinkGpuError:
    """The error, with the changes to parts of its gang's plan under which another attempt could succeed."""
    vars(error)["remedy"] = changes
    return error


def shortened(text: str, most: int) -> str:
    """Its start and its end, where it is longer than `most` characters."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [... {len(text) - most:,} characters left out ...] {text[-most // 2 :]}"


def error_of(kind: str, message: str) -> FlinkGpuError:
    return getattr(errors, kind, WorkerError)(message)


def is_same_user(connection: Any) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return struct.unpack("3i", credentials)[1] == os.getuid()


class Channel:
    """Any thread may send; one thread at a time receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.Lock()
        self._arrived = bytearray()

    @staticmethod
    def connect(path: str) -> Channel:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(path)
        except OSError:
            connection.close()
            raise
        return Channel(connection)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, header: Header, payload: Any = b"") -> None:
        self.write(encode(header, len(payload)), payload)

    def write(self, frames: bytes, payload: Any = b"") -> None:
        """Send encoded frames, and the payload of the last."""
        with self._sending:
            self._socket.sendall(frames)
            if len(payload):
                self._socket.sendall(payload)

    def receive(self) -> Frame:
        """The next frame. Raises EOFError where the peer has gone."""
        while (frame := self.take()) is None:
            self.read()
        return frame

    def read(self) -> None:
        """Wait for more bytes. Memory grows with what arrives, not with what a frame claims."""
        try:
            chunk = self._socket.recv(_CHUNK_BYTES)
        except OSError:
            chunk = b""
        if not chunk:
            raise EOFError
        self._arrived += chunk

    def take(self) -> Frame | None:
        """The next frame, if all of it has been read."""
        arrived = self._arrived
        if len(arrived) < SIZES.size:
            return None
        header_bytes, payload_bytes = decode_sizes(arrived)
        middle = SIZES.size + header_bytes
        if len(arrived) < (end := middle + payload_bytes):
            return None
        header = decode_header(arrived[SIZES.size : middle])
        payload = bytes(memoryview(arrived)[middle:end]) if payload_bytes else b""
        del arrived[:end]
        return header, payload

    def close(self) -> None:
        # Closing alone would not tell the peer while another thread waits to receive.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
