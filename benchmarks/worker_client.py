"""A session opened from Python, so that benchmarks and tests can drive a worker without Flink."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import pyarrow as pa

from benchmarks import worker_pool
from flink_gpu import __version__
from flink_gpu.errors import WorkerError
from flink_gpu.runtime.batches import ColumnBatch
from flink_gpu.runtime.blobs import Blob
from flink_gpu.runtime.options import Options
from flink_gpu.runtime.types import arrow_schema, schema_from_json
from flink_gpu.worker import codec
from flink_gpu.worker.protocol import Channel, Frame, Header, error_of
from flink_gpu.worker.ring import Ring


class ClientSession:
    """Sends one request at a time to a worker of the process `owner`, and waits for its rows."""

    def __init__(
        self,
        plan: Mapping[str, Any],
        blobs: Sequence[Blob] = (),
        options: Mapping[str, str] | None = None,
        *,
        owner: int | None = None,
        subtask: int = 0,
        job: str = "",
        code: tuple[str, bytes] = ("", b""),
    ) -> None:
        self._sent = schema_from_json(plan["source"]["columns"])
        self._received = schema_from_json(plan["sink"]["columns"])
        self.metrics: dict[str, Any] = {}
        self._slot = 0
        self._worker: Channel | None = None
        checked = Options(options)
        task = {"job": job, "index": subtask, "parallelism": subtask + 1, "attempt": 0, "host": "127.0.0.1"}
        common = {"options": checked.given, "task": task}
        self._lease = worker_pool.connect(owner or os.getpid(), checked["gpu.worker.start-timeout"])
        try:
            needs = plan.get("worker", {})
            self._lease.send(
                {"type": "acquire", "version": __version__, "code": code[0], "needs": needs, **common}
            )
            self.grant = self._from_supervisor()
            self._worker = Channel.connect(self.grant["socket"])
            self._send(
                {"type": "open", "plan": plan, "blobs": len(blobs), "grant": self.grant, **common}, code[1]
            )
            for blob in blobs:
                if isinstance(blob, bytes):
                    self._send({"type": "blob"}, blob)
                else:
                    self._send({"type": "blob", "digest": blob.digest, "file": blob.path})
            self.ready = self._receive()[0]
            self._ring = Ring.map(self.ready["ring"], self.ready["slots"], self.ready["slot_bytes"])
            self._send({"type": "mapped"})
        except BaseException:
            self.close()
            raise

    def call(self, rows: pa.RecordBatch) -> pa.Table:
        """The results for `rows`, which have the source's columns."""
        fitting = self._ring.batch_bytes * rows.num_rows // max(rows.nbytes, 1)
        results = []
        for batch in ColumnBatch.from_arrow(self._sent, rows).pieces(
            max(1, min(fitting, self.ready["batch_rows"]))
        ):
            encoding = codec.Encoding.of(batch)
            payload = np.empty(encoding.size if encoding.size > self._ring.slot_bytes else 0, np.uint8)
            layout = encoding.write(payload if len(payload) else self._ring.input(self._slot))
            results.append(self.request({"type": "batch", "slot": self._slot, **layout}, payload))
        return pa.concat_tables(results)

    def request(self, header: Header, payload: Any = b"") -> pa.Table:
        """Send a `batch`, `read`, `flush` or `end`, and return the rows that it gives."""
        self._send(header, payload)
        batches = []
        while (frame := self._receive())[0]["type"] == "batch":
            layout, inline = frame
            batch = codec.decode(self._received, layout, inline or self._ring.memory)
            batches.append(batch.copy_to_arrow())
            self._send({"type": "free", "slot": layout["slot"]})
        self._slot += frame[0].get("kept", False)
        return pa.Table.from_batches(batches, arrow_schema(self._received))

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self._lease.close()
        self.__dict__.pop("_ring", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, header: Header, payload: Any = b"") -> None:
        assert self._worker is not None
        # The next receive finds the worker's last words, or that it left none.
        with suppress(OSError):
            self._worker.send(header, payload)

    def _receive(self) -> Frame:
        assert self._worker is not None
        try:
            header, payload = self._worker.receive()
        except EOFError:
            header, payload = self._from_supervisor(), b""
        self.metrics = header.get("metrics", self.metrics)
        return _unless_error(header), payload

    def _from_supervisor(self) -> Header:
        try:
            return _unless_error(self._lease.receive()[0])
        except EOFError:
            raise WorkerError("The workers' supervisor was killed. Run the job again.") from None


def _unless_error(header: Header) -> Header:
    if header["type"] == "error":
        raise error_of(header["kind"], header["message"])
    return header
