"""Writes scalars as TensorBoard event files."""

from __future__ import annotations

import io
import secrets
import time
from collections.abc import Mapping
from typing import BinaryIO

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from flink_gpu.storage.paths import AnyPath, RemotePath

_UPLOAD_SECONDS = 30.0


class EventFile:
    """A new event file in `folder`. TensorBoard shows all files of one folder as one run.

    Nothing can be appended on S3, so a remote folder gets a further file from time to time.
    """

    def __init__(self, folder: AnyPath) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._begin()

    def add(self, step: int, wall_time: float, values: Mapping[str, float]) -> None:
        summary = Summary(
            value=[Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        )
        self._write(Event(wall_time=wall_time, step=step, summary=summary))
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
        self._write(Event(wall_time=self._begun, file_version="brain.Event:2"))

    def _write(self, event: Event) -> None:
        RecordWriter(self._file).write(event.SerializeToString())
