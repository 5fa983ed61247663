"""One rank of a gang: its input, its group, and what it hands back to a Python client.

`jobs/GangJob.java` launches it. The body is a pickled function, or for SQL and Java a `Call`.
"""

from __future__ import annotations

import base64
import json
import os
import queue
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from flink_gpu.distributed.gang import BatchStream, Event, Recovery, TooLargeForGpuError
from flink_gpu.errors import DeviceError, FlinkGpuError, GangError, OutOfMemoryError, StorageError, UsageError
from flink_gpu.runtime import memory, pickling
from flink_gpu.runtime.batches import ColumnBatch
from flink_gpu.runtime.casting import to_arrow_batch
from flink_gpu.runtime.thread_pools import thread_pools
from flink_gpu.runtime.types import Schema, schema_of, schema_to_json
from flink_gpu.storage.block_store import OPEN, BlockStore
from flink_gpu.storage.blocks import Block
from flink_gpu.storage.folders import patiently
from flink_gpu.storage.manifests import Manifest
from flink_gpu.storage.table_rows import StoredRows
from flink_gpu.storage.writing import BlockWriter
from flink_gpu.worker.functions import blaming, function_error, unpickle
from flink_gpu.worker.link import Link
from flink_gpu.worker.pipeline import Pipeline
from flink_gpu.worker.plan import json_rows
from flink_gpu.worker.protocol import with_remedy
from flink_gpu.worker.rank_streams import CheckpointedStream, RankStream
from flink_gpu.worker.session import CancelledError, Session
from flink_gpu.worker.sinks import Spec

if TYPE_CHECKING:
    import torch

    from flink_gpu.distributed.collectives import Group

_EVENT_SECONDS, _REMOTE_EVENT_SECONDS = 0.2, 2.0
_MOST_WAITING_EVENTS, _MOST_UNREAD_FILES = 10_000, 100
# All ranks' receipts reach the client in one of Flink's messages, which hold 10 MB.
_INLINE_RESULT_BYTES = 1 << 20
# Flink keeps a job's first failure, which should be the failed rank's own and not its echo.
_ECHO_DELAY_SECONDS = 1.0


class Rank:
    """The `Gang` that a body is given."""

    def __init__(
        self,
        spec: Spec,
        context: Session,
        group: Group,
        inputs: Mapping[str, Manifest],
        stream: RankStream | None,
    ) -> None:
        self._spec, self._context = spec, context
        self._store = BlockStore(spec["root"])
        self.rank, self.size, self.group = group.rank, group.size, group
        self.attempt: int = spec.get("attempt", context.task["attempt"])
        self.run_id: str = spec["call"]["run"] if "call" in spec else spec["generation"]
        self.options = context.options
        self.placement = context.device
        self.device: torch.device = context.device.torch
        self.device_reason: str = context.metrics()["deviceReason"]
        self.may_fall_back, self.note_fallback = context.may_fall_back, context.note_fallback
        self.stream: BatchStream | None = stream
        self.recovery: Recovery | None = stream if isinstance(stream, CheckpointedStream) else None
        self.inputs: dict[str, StoredRows] = {
            name: StoredRows(manifest, context.cache, context.device).share(self.rank, self.size)
            for name, manifest in inputs.items()
        }
        self.outputs: dict[str, str] = dict(spec.get("outputs", {}))
        """The generation that each output is written to."""
        self._files = self._store.folder(spec["generation"])
        self.folder = self._store.path_of(spec["generation"])
        self._outputs: dict[str, tuple[Schema, BlockWriter]] = {}
        self._events: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._sent = 0

    def emit(self, event: Event) -> None:
        if "call" not in self._spec:
            self._events.put(json.dumps(event))
        elif "message" in event:  # SQL and Java have only the log.
            print(event["message"])

    def write(self, name: str, rows: pa.Table | pa.RecordBatch) -> None:
        if name not in self._outputs:
            block_bytes = self.options["gpu.persist.block-size"]
            writer = BlockWriter(self._store, self.outputs[name], block_bytes, self._context.cache)
            self._outputs[name] = schema_of(rows.schema), writer
        schema, writer = self._outputs[name]
        for batch in rows.to_batches() if isinstance(rows, pa.Table) else [rows]:
            writer.write(ColumnBatch.from_arrow(schema, to_arrow_batch(batch, schema)).copy_to_arrow())

    def written(self) -> dict[str, tuple[list[dict[str, str]], list[Block]]]:
        """The columns of each output, and this rank's blocks of it."""
        return {
            name: (schema_to_json(schema), writer.flush()) for name, (schema, writer) in self._outputs.items()
        }

    def leave_result(self, value: Any, link: Link, is_fed_by_flink: bool) -> None:
        outputs = self.written()
        try:
            pickled = pickling.dumps((_on_host(value), outputs))
        except Exception as failure:
            raise UsageError(
                f"The result of rank {self.rank} cannot be sent to the client ({failure}). Return plain "
                "values, such as a state_dict."
            ) from None
        name = f"result-{self.attempt}-{self.rank}"
        signed = pickling.signed(pickled, self._spec["key"], name)
        receipt = {"generation": self._spec["generation"], "rank": self.rank, "name": name}
        # A job that feeds its ranks is cancelled if they return early, and then carries no receipts.
        if len(signed) * self.size <= _INLINE_RESULT_BYTES and not is_fed_by_flink:
            receipt["contents"] = base64.b64encode(signed).decode()
        elif self._has_client():
            patiently(lambda: self._files.write(name, signed))
        link.send_batch(json_rows("receipt", [receipt]))

    def _has_client(self) -> bool:
        """A job that learns from a stream may outlive its client, which then reads no more files."""
        return self.recovery is None or (
            self._files.has(OPEN)
            and not self._files.has(f"events-{self.attempt}-{self.rank}-{self._sent - _MOST_UNREAD_FILES}")
        )

    @contextmanager
    def sending_events(self) -> Iterator[None]:
        done = threading.Event()

        def send() -> None:
            events: list[str] = []
            while True:
                last = done.wait(_EVENT_SECONDS if self._files.is_local else _REMOTE_EVENT_SECONDS)
                events += [self._events.get() for _ in range(self._events.qsize())]
                # Events that cannot be written now go with the next.
                with suppress(StorageError):
                    del events[:-_MOST_WAITING_EVENTS]
                    if events and self._has_client():
                        name = f"events-{self.attempt}-{self.rank}-{self._sent}"
                        self._files.write(name, "\n".join(events).encode())
                        events, self._sent = [], self._sent + 1
                if last:
                    return

        thread = threading.Thread(target=send, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def run_rank(plan: Mapping[str, Any], context: Session, link: Link) -> None:
    from flink_gpu.distributed.rendezvous import join_group
    from flink_gpu.kernels import replay
    from flink_gpu.worker.serving.calls import Call

    spec, rank, size = plan["sink"], context.subtask, context.task["parallelism"]
    if call := Call(spec["call"], context, link) if "call" in spec else None:
        from flink_gpu.worker.serving.algorithms import ALGORITHMS

        body, inputs = partial(call.run, algorithm=ALGORITHMS[spec["call"]["algorithm"]].run), call.inputs
    else:
        if "state" not in spec:
            BlockStore(spec["root"]).require_open(spec["generation"])
        with blaming(f"Loading {plan['name']}"):
            body = unpickle(context.blobs[spec["body"]])
        inputs = {name: context.follow(reference).manifest for name, reference in spec["inputs"].items()}
    context.leftovers.inspect()
    if plan["worker"].get("clears_card"):
        context.account.clear_card(
            {generation for table in inputs.values() for generation in table.generations}
        )
    if "fallback" in spec:
        context.note_fallback(spec["fallback"])
    if spec.get("was_crowded"):
        context.cache.device.set_budget(0)  # Its own input would only crowd the card again.

    def exchange(mine: dict[str, Any]) -> list[dict[str, Any]]:
        link.send({"type": "announce", "value": {"member": mine, "machine": os.uname().nodename}})
        peers = link.receive("peers")[0]["peers"]
        neighbours = sum(peer["machine"] == os.uname().nodename for peer in peers)
        context.resources.enter_context(_sharing_cores(neighbours))
        return [peer["member"] for peer in peers]

    try:
        with ExitStack() as stack:
            group = stack.enter_context(
                join_group(
                    rank=rank,
                    size=size,
                    host=context.task["host"],
                    device=context.device.torch,
                    exchange=exchange,
                    timeout=spec.get("timeout") or context.options["gpu.gang.stall-timeout"],
                    default_group=spec.get("default_group", False),
                )
            )
            if call:
                spec = spec | call.join(group)
            gang = Rank(spec, context, group, inputs, _open_stream(plan, context, link, stack))
            if "fallback" in spec:
                gang.emit({"kind": "warning", "message": f"{spec['fallback']}, and continues on the CPU."})
            with _naming_remedies(plan, context):
                with gang.sending_events(), replay.refused(spec.get("graph_refusal")):
                    value = body(gang)
                context.device.synchronize()
    except GangError:
        time.sleep(_ECHO_DELAY_SECONDS)
        raise
    except (FlinkGpuError, CancelledError):
        raise
    except BaseException as failure:
        if memory.is_out_of_memory(failure):
            raise _out_of_memory(context, failure) from None
        raise function_error(f"Rank {rank} of {plan['name']}", failure) from failure
    if not call:
        gang.leave_result(value, link, plan["source"]["kind"] == "ring")


@contextmanager
def _naming_remedies(plan: Mapping[str, Any], context: Session) -> Iterator[None]:
    """Say how the gang could succeed. The rank is still in its group, so no echo can come first."""
    from flink_gpu.kernels.replay import CaptureError

    try:
        yield
    except CaptureError as failure:
        context.leftovers.spoil()
        error = DeviceError(f"On {context.device}, {failure}.")
        raise with_remedy(error, sink={"graph_refusal": str(failure)}) from None
    except TooLargeForGpuError as failure:
        changes = {"sink": {"fallback": str(failure)}, "worker": {"stay_on_cpu": str(failure)}}
        raise with_remedy(OutOfMemoryError(f"Rank {context.subtask}: {failure}."), **changes) from None
    except FlinkGpuError:
        raise
    except Exception as failure:
        is_curable = memory.is_out_of_memory(failure) and not plan["worker"].get("clears_card")
        if not (is_curable and context.account.clear_card()):
            raise
        error = _out_of_memory(context, failure)
        raise with_remedy(error, sink={"was_crowded": True}, worker={"clears_card": True}) from None


def _out_of_memory(context: Session, failure: BaseException) -> DeviceError:
    return OutOfMemoryError(
        f"Rank {context.subtask} ran out of memory on {context.device}: {failure}\nUse smaller batches, more "
        "workers, or device='cpu'."
    )


def _open_stream(
    plan: Mapping[str, Any], context: Session, link: Link, stack: ExitStack
) -> RankStream | None:
    if plan["source"]["kind"] == "none":
        return None
    stream = (CheckpointedStream if "state" in plan["sink"] else RankStream)(plan["sink"], context, link)
    pipeline = Pipeline(plan, stream, context, link)
    ticket = {"share": context.subtask, "shares": context.task["parallelism"]}
    stack.enter_context(
        stream.filled_by(lambda: pipeline.read(ticket) if pipeline.source else pipeline.serve())
    )
    return stream


@contextmanager
def _sharing_cores(ranks: int) -> Iterator[None]:
    """Ranks on one machine divide its cores, or their thread pools would fight."""
    import torch

    before = torch.get_num_threads()
    threads = max(1, min(before, len(os.sched_getaffinity(0)) // ranks))
    torch.set_num_threads(threads)
    try:
        with thread_pools("blas").limit(limits=threads):
            yield
    finally:
        torch.set_num_threads(before)


def _on_host(value: Any) -> Any:
    """The client may have no GPU, so tensors and modules in a result leave theirs."""
    import torch

    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, torch.nn.Module):
        return value.cpu()
    if type(value) in (list, tuple):
        return type(value)(map(_on_host, value))
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = _on_host(item)
    return value
