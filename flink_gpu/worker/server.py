"""The device worker's process: `python -m flink_gpu.worker.server`, started by the supervisor."""

from __future__ import annotations

import ctypes
import gc
import importlib
import os
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from flink_gpu.errors import FlinkGpuError, StorageError, WorkerError
from flink_gpu.runtime.blobs import Blob, LargeBlob
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.cache import BlockCache
from flink_gpu.worker import output, user_code
from flink_gpu.worker.account import Account
from flink_gpu.worker.blob_copies import BlobCopies
from flink_gpu.worker.leftovers import Leftovers
from flink_gpu.worker.link import Link
from flink_gpu.worker.pipeline import Pipeline
from flink_gpu.worker.protocol import Channel, Header, error_header, is_same_user
from flink_gpu.worker.ring import page_locked, reserve_ring, still_locked
from flink_gpu.worker.session import CancelledError, Session
from flink_gpu.worker.sinks import ParquetCommitter, ParquetSink, Sink
from flink_gpu.worker.sources import BlockSource
from flink_gpu.worker.table_sinks import BlockLister, BlockSink, StagedCommitter, TableCommitter

SINKS: dict[str, type[Sink]] = {
    "ring": Sink,
    "blocks": BlockSink,
    "commit-blocks": BlockLister,
    "commit-staged": StagedCommitter,
    "commit-table": TableCommitter,
    "parquet": ParquetSink,
    "commit-parquet": ParquetCommitter,
}
_SWEEP_SECONDS = 5
_RECEIPT_BATCH_BYTES = 16 << 10
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Worker:
    def __init__(self, folder: Path, supervisor: Channel) -> None:
        self._folder, self._supervisor = folder, supervisor
        self._cache, self._blob_copies = BlockCache(), BlobCopies(folder)
        self._account = Account(supervisor, self._cache)
        self._leftovers = Leftovers(lambda changed: supervisor.send({"type": "flags", "changed": changed}))
        self._for_main_thread: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def run(self) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._folder / "sock"))
        listener.listen(128)
        _in_background(lambda: self._accept(listener))
        _in_background(self._forget_what_is_gone)
        self._supervisor.send({"type": "listening"})
        while True:
            self._for_main_thread.get()()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            connection, _ = listener.accept()
            if is_same_user(connection):
                _in_background(partial(self._greet, Channel(connection)))
            else:
                connection.close()

    def _greet(self, channel: Channel) -> None:
        try:
            opening, archive = channel.receive()
            frames = [channel.receive() for _ in range(opening["blobs"])]
            blobs = [self._blob(*frame) for frame in frames]
            context = Session(opening, blobs, self._cache, self._account, self._leftovers)
            exclusive = opening["plan"].get("worker", {}).get("exclusive")
            lease = int(opening["grant"]["lease"])
        except Exception as failure:
            with suppress(OSError):
                channel.send(error_header(_explained(failure)))
            channel.close()
            return
        link = Link(channel, context)
        serve = partial(self._serve, lease, opening, archive, context, link)
        if exclusive:
            # Training code may set signal handlers, which only the main thread can.
            self._for_main_thread.put(serve)
        else:
            serve()
        context.cancelled.wait()
        channel.close()

    def _blob(self, header: Header, payload: bytes) -> Blob:
        if "shared" in header:
            return LargeBlob(header["digest"], self._blob_copies.open(header["shared"]))
        return (
            LargeBlob(header["digest"], os.open(header["file"], os.O_RDONLY)) if "file" in header else payload
        )

    def _serve(self, lease: int, opening: Header, archive: bytes, context: Session, link: Link) -> None:
        self._supervisor.send({"type": "began", "lease": lease})
        last_word: Header = {"type": "finished"}
        self._leftovers.begin_session()
        try:
            paths = opening["plan"].get("worker", {}).get("paths", ())
            user_code.install(archive, paths, self._folder / "code")
            with context.in_thread(), context.resources:
                self._run(opening, context, link)
        except CancelledError:
            pass
        except BaseException as failure:
            last_word = error_header(_explained(failure))
        if context.log is not None:
            context.log.close()
        link.release_ring()
        healthy = self._leftovers.end_session(context.device) and not still_locked
        files, holds = user_code.loaded_files(), sorted(self._cache.held_files())
        report = {"files": files, "holds": holds, "healthy": healthy}
        self._supervisor.send({"type": "cached", "bytes": self._cache.device.used})
        self._supervisor.send({"type": "ended", "lease": lease, **report})
        with suppress(CancelledError):
            link.send(last_word)

    def _run(self, opening: Header, context: Session, link: Link) -> None:
        plan, options = opening["plan"], context.options
        self._account.apply_limits(context.device, options)
        kinds = plan["source"]["kind"], plan["sink"]["kind"]
        carries_rows = "ring" in kinds and not kinds[1].startswith("commit-") and kinds[0] != "named"
        batch_bytes = context.batch_bytes if carries_rows else _RECEIPT_BATCH_BYTES
        folders = [options["gpu.ring.dir"], str(self._folder)]
        ring = context.resources.enter_context(reserve_ring(folders, batch_bytes, options["gpu.ring.slots"]))
        context.resources.enter_context(page_locked(ring, context.device))
        description = {"batch_rows": options["gpu.batch.max-rows"], "cold": int(opening["grant"]["cold"])}
        if kinds[0] == "empty":
            description["cards"] = opening["grant"]["cards"]
        if plan["sink"]["kind"] == "gang":
            from flink_gpu.worker.gang import run_rank

            link.offer(ring, description)
            run_rank(plan, context, link)
        else:
            pipeline = Pipeline(plan, SINKS[plan["sink"]["kind"]](plan["sink"], context, link), context, link)
            held = pipeline.source.held() if isinstance(pipeline.source, BlockSource) else []
            link.offer(ring, {**description, "held": held})
            pipeline.serve()

    def _forget_what_is_gone(self) -> None:
        while True:
            time.sleep(_SWEEP_SECONDS)
            cached, gone = self._cache.files(), set()
            for root, generation in {file[:2] for file in cached}:
                with suppress(StorageError):
                    present = {
                        (root, generation, name) for name in BlockStore(root).folder(generation).names()
                    }
                    gone |= {file for file in cached if file[:2] == (root, generation)} - present
            self._account.forget(gone)
            self._blob_copies.forget_what_is_gone()


def _explained(failure: BaseException) -> FlinkGpuError:
    if isinstance(failure, FlinkGpuError):
        return failure
    details = "".join(traceback.format_exception(failure)).rstrip()
    return WorkerError(f"The worker failed with {type(failure).__name__}: {failure}\n{details}")


def _in_background(task: Callable[[], None]) -> None:
    threading.Thread(target=task, daemon=True).start()


def _import_for_good(modules: Sequence[str]) -> None:
    # What modules define is never garbage, and looking through it takes a fifth of torch's import.
    gc.disable()
    for module in modules:
        with suppress(Exception):  # A session that needs it reports the cause.
            importlib.import_module(module)
    gc.freeze()
    gc.enable()


def main() -> None:
    folder, control, supervisor_pid = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != supervisor_pid:
        return
    if hasattr(libc, "mallopt"):
        # Otherwise each batch-sized temporary is mapped afresh, and costs a fault for every page.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
    os.set_inheritable(control, False)
    output.install()
    worker = Worker(folder, Channel(socket.socket(fileno=control)))
    _import_for_good(sys.argv[4:])
    worker.run()


if __name__ == "__main__":
    main()
