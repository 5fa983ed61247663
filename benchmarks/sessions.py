"""Driving a device worker without Flink, as fast as it will go."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa

from benchmarks.worker_client import ClientSession
from flink_gpu.runtime.batches import ColumnBatch, arrow_from_dense
from flink_gpu.runtime.types import parse_type
from flink_gpu.worker import codec, plan

VECTORS = {"vector": parse_type("ARRAY<FLOAT>")}


def session_plan(
    fn: Callable[..., Any], output: str, library: str, device: str, source: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], list[bytes]]:
    """A plan that sends back `fn` of the column `vector`."""
    outputs, blobs = {"result": parse_type(output)}, list[bytes]()
    pickled = cloudpickle.dumps((fn, {}))
    stage = plan.Stage(name="fn", inputs=list(VECTORS), outputs=outputs, library=library, pickled=pickled)
    session = {
        "source": plan.ring(VECTORS) | dict(source or {}),
        "stages": [stage.to_json(blobs)],
        "sink": plan.ring(outputs),
        "worker": {"device": device},
    }
    return session, blobs


class Flood(ClientSession):
    """Keeps every slot in flight, as a subtask does, but spends nothing on packing or reading rows."""

    def send_repeatedly(self, vectors: np.ndarray, batches: int) -> None:
        rows = ColumnBatch.from_arrow(VECTORS, pa.record_batch({"vector": arrow_from_dense(vectors)}))
        slots = min(self._ring.slots, batches)
        for slot in range(slots):
            layout = codec.Encoding.of(rows).write(self._ring.input(slot))
            self._send({"type": "batch", "slot": slot, **layout})
        for done in range(batches):
            while (header := self._receive()[0])["type"] == "batch":
                self._send({"type": "free", "slot": header["slot"]})
            if done + slots < batches:
                self._send({"type": "batch", "slot": header["slot"], **layout})

    def scan(self) -> None:
        """Have the worker read its table once."""
        self._send({"type": "read", "ticket": {"share": 0, "shares": 1}})
        while (header := self._receive()[0])["type"] == "batch":
            self._send({"type": "free", "slot": header["slot"]})
