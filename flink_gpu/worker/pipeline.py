"""Moving a session's batches from its source, through its stages, to its sink."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from flink_gpu.errors import WorkerError
from flink_gpu.runtime import counters
from flink_gpu.runtime.batches import ColumnBatch
from flink_gpu.runtime.types import schema_from_json
from flink_gpu.worker import codec
from flink_gpu.worker.link import Link
from flink_gpu.worker.overlap import Job, Overlap
from flink_gpu.worker.plan import Stage, needed_columns
from flink_gpu.worker.protocol import Header
from flink_gpu.worker.session import Session
from flink_gpu.worker.sinks import Sink
from flink_gpu.worker.sources import open_source
from flink_gpu.worker.stages import StageRunner


class _Step(NamedTuple):
    """Rows for the stages, if any, and what to do once the sink has their results."""

    batch: ColumnBatch | None
    then: Job | None = None
    settled: range | None = None
    """Bytes of the ring that will not change until the subtask has read those results."""
    most_rows: int = 2**31
    """The most rows to hand to the sink at once."""
    release: Literal["flush", "end"] | None = None
    """Why the stages must now compute the rows that they hold."""


class Pipeline:
    def __init__(self, plan: Mapping[str, Any], sink: Sink, context: Session, link: Link) -> None:
        self._sink, self._context, self._link = sink, context, link
        self._schema = schema_from_json(plan["source"].get("columns", ()))
        stages = [Stage.from_json(spec, context.blobs) for spec in plan.get("stages", ())]
        self._overlaps = context.device.is_accelerator and bool(stages)
        self._lends = not self._overlaps
        # A generator may change its input between two results.
        self._answers_in_place = all(stage.shape == "map" for stage in stages)
        keeps = needed_columns(stages, list(sink.schema))[1:]
        self._runners = [StageRunner(*pair, context) for pair in zip(stages, keeps, strict=True)]
        self.source = open_source(plan["source"], context, self._runners)
        self._deliver = _at_once

    def serve(self) -> None:
        """Do what the subtask asks until its input ends."""
        self._run(self._requests())

    def read(self, ticket: Mapping[str, Any]) -> None:
        self._run(self._share(ticket))

    def _run(self, steps: Iterator[_Step]) -> None:
        if not self._overlaps:
            return self._compute(steps)
        with Overlap(map(self._uploaded, steps), self._context, self._link.end_input) as overlap:
            self._deliver = overlap.deliver
            self._compute(iter(overlap))

    def _uploaded(self, step: _Step) -> _Step:
        return step if step.batch is None else step._replace(batch=self._runners[0].uploaded(step.batch))

    def _compute(self, steps: Iterator[_Step]) -> None:
        for step in steps:
            if step.batch is not None:
                self._context.check_cancelled()
                counters.count("batches")
                counters.count("rowsIn", step.batch.rows)
                self._advance(step.batch, 0, step)
            for position, runner in enumerate(self._runners if step.release else ()):
                for result in runner.release(is_end=step.release == "end"):
                    self._advance(result, position + 1, step)
            if step.then is not None:
                self._deliver(step.then)

    def _advance(self, batch: ColumnBatch, position: int, step: _Step) -> None:
        if position < len(self._runners):
            for result in self._runners[position].run(batch):
                self._advance(result, position + 1, step)
        else:
            counters.count("rowsOut", batch.rows)
            self._deliver(partial(self._write, batch.select(self._sink.schema), step.settled, step.most_rows))

    def _write(self, batch: ColumnBatch, settled: range | None, most_rows: int) -> None:
        self._link.settled = settled
        for piece in batch.pieces(most_rows):
            self._sink.write(piece)

    def _requests(self) -> Iterator[_Step]:
        answer = _Step(None, partial(self._link.send, {"type": "answered"}))
        while True:
            header, payload = self._link.receive()
            match header["type"]:
                case "batch":
                    yield self._slot(header, payload)
                case "read":
                    yield from self._share(header["ticket"])
                    yield answer
                case "release":
                    yield answer._replace(release="flush")
                case "flush":
                    yield _Step(None, self._sink.flush, release="flush")
                    yield answer
                case "checkpoint":
                    yield _Step(None, partial(self._sink.checkpoint, header["id"]))
                    yield answer
                case "aborted":
                    self._sink.abort(header["id"])
                case "end":
                    yield _Step(None, self._sink.finish, release="end")
                    return
                case unknown:
                    raise WorkerError(f"The worker got an unknown message: {unknown!r}.")

    def _share(self, ticket: Mapping[str, Any]) -> Iterator[_Step]:
        assert self.source is not None
        yield _Step(None, partial(setattr, self._sink, "part", ticket["share"]))
        # A run of blocks goes through the stages whole, and its results leave in batches.
        most_rows = self._context.options["gpu.batch.max-rows"] if self._overlaps else 2**31
        for batch in self.source.read(ticket):
            yield _Step(batch, most_rows=most_rows)
        yield _Step(None, self._sink.flush, release="end")

    def _slot(self, header: Header, payload: bytes) -> _Step:
        ring = self._link.ring
        assert ring is not None
        slot = ring.input(header["slot"])
        loans: list[Any] = []
        batch = codec.decode(
            self._schema, header, payload or slot, loans if self._lends and ring.slots > 1 else None
        )
        counters.count("bytesIn", int(sum(header["buffers"][1::2])))
        # The subtask reads a result before it learns that the slot is free.
        settled = ring.input_range(header["slot"]) if self._answers_in_place else None
        return _Step(batch, partial(self._free_slot, header["slot"], loans), settled)

    def _free_slot(self, slot: int, loans: list[Any]) -> None:
        """A slot of which a function kept a part is never filled again, and functions then get copies."""
        kept = any(loan() is not None for loan in loans)
        if kept:
            self._lends = False
            self._link.await_delivery()  # The function's next call may change what it kept.
        self._link.send({"type": "consumed", "slot": slot, "kept": kept})


def _at_once(job: Job) -> None:
    job()
