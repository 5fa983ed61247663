"""Moving a session's batches from its source, through its stages, to its sink."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flink_gpu.errors import WorkerError
from flink_gpu.runtime import metrics
from flink_gpu.runtime.batches import Batch
from flink_gpu.runtime.types import schema_from_json
from flink_gpu.worker import codec
from flink_gpu.worker.context import Context
from flink_gpu.worker.link import Link
from flink_gpu.worker.plan import Stage, needed_columns
from flink_gpu.worker.protocol import Header
from flink_gpu.worker.sinks import Sink
from flink_gpu.worker.sources import open_source
from flink_gpu.worker.stages import StageRunner


class Pipeline:
    def __init__(self, plan: Mapping[str, Any], sink: Sink, context: Context, link: Link) -> None:
        self._sink, self._context, self._link = sink, context, link
        self._schema = schema_from_json(plan["source"].get("columns", ()))
        self._lends = True
        stages = [Stage.from_json(spec, context.blobs) for spec in plan.get("stages", ())]
        self.source = open_source(plan["source"], context, stages[0].shrinks if stages else 1)
        # A generator may change its input between two results.
        self._answers_in_place = all(stage.shape == "map" for stage in stages)
        keeps = needed_columns(stages, list(sink.schema))[1:]
        self._runners = [StageRunner(*pair, context) for pair in zip(stages, keeps, strict=True)]

    def serve(self) -> None:
        """Do what the subtask asks until its input ends."""
        link = self._link
        while True:
            header, payload = link.receive()
            match header["type"]:
                case "batch":
                    kept = self._take_slot(header, payload)
                    link.send({"type": "consumed", "slot": header["slot"], "kept": kept})
                case "read":
                    self.read(header["ticket"])
                    link.send({"type": "answered"})
                case "flush":
                    self._sink.flush()
                    link.send({"type": "answered"})
                case "end":
                    self._sink.finish()
                    return
                case unknown:
                    raise WorkerError(f"The worker got an unknown message: {unknown!r}.")

    def read(self, ticket: Mapping[str, Any]) -> None:
        assert self.source is not None
        self._sink.part = ticket["share"]
        for batch in self.source.read(ticket):
            self._context.check_cancelled()
            self._take(batch)
        self._sink.flush()

    def _take_slot(self, header: Header, payload: bytes) -> bool:
        """Process a batch from the ring, and say whether a function kept part of its slot.

        Such a slot is never filled again, and functions get copies from then on.
        """
        ring = self._link.ring
        assert ring is not None
        slot = ring.input(header["slot"])
        batch = codec.decode(self._schema, header, payload or slot)
        metrics.count("bytesIn", sum(header["buffers"][1::2]))
        loans: list[Any] = []
        # The subtask reads a result before it learns that the slot is free.
        self._link.settled = ring.input_range(header["slot"]) if self._answers_in_place else None
        self._take(codec.lendable(batch, slot, loans) if self._lends and ring.slots > 1 else batch)
        # A copy from the slot may still be under way.
        self._context.device.synchronize()
        kept = any(loan() is not None for loan in loans)
        if kept:
            self._lends = False
            self._link.await_delivery()  # The function's next call may change what it kept.
        return kept

    def _take(self, batch: Batch) -> None:
        metrics.count("batches")
        metrics.count("rowsIn", batch.rows)
        self._advance(batch, 0)

    def _advance(self, batch: Batch, position: int) -> None:
        if position < len(self._runners):
            for result in self._runners[position].run(batch):
                self._advance(result, position + 1)
        else:
            metrics.count("rowsOut", batch.rows)
            self._sink.write(batch.select(self._sink.schema))
