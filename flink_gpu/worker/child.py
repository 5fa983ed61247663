"""A worker's process, as its supervisor sees it."""

from __future__ import annotations

import asyncio
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from flink_gpu.errors import GangError, WorkerError
from flink_gpu.runtime import processes
from flink_gpu.runtime.options import Options
from flink_gpu.worker import protocol
from flink_gpu.worker.protocol import Header

_STDERR_TAIL_BYTES = 2000
# A worker that is stuck holding its GIL must not hold up the one that asks.
_SHRINK_SECONDS = 10.0


async def receive(reader: asyncio.StreamReader) -> Header:
    header_bytes, _ = protocol.decode_sizes(await reader.readexactly(protocol.SIZES.size))
    return protocol.decode_header(await reader.readexactly(header_bytes))


@dataclass(eq=False)
class Loan:
    """One session's claim on a worker. It lasts as long as the claimant's connection."""

    number: int
    exclusive: bool
    claimant: asyncio.StreamWriter
    rank: int | None
    job: str
    clears_card: bool
    """Whether the card's other workers may cache nothing meanwhile."""
    granted: float = field(default_factory=time.time)
    running: bool = False
    abandoned: bool = False
    """The claimant has gone, and the session has yet to notice."""


class Child:
    """`card` is the same for workers of one GPU. `settle` answers a worker's questions about memory.

    A worker without a `key` is started ahead of any session, and imports torch meanwhile.
    """

    def __init__(
        self,
        key: str | None,
        card: tuple[str, str | None],
        folder: Path,
        changed: Callable[[], None],
        settle: Callable[[Child, Header], Awaitable[Any]],
    ) -> None:
        self.key, self.card, self.device, self.folder = key, card, card[0], folder
        self._preloaded = ["torch"] if key is None else []
        self.cached = 0
        """The most bytes that its cache holds of the card."""
        self.has_changed_flags = False
        self.leases: dict[int, Loan] = {}
        self.holds: set[str] = set()
        self.last_rank: int | None = None
        self.listening = False
        self.retired = False
        self.obituary: str | None = None
        self.idle_since = time.monotonic()
        self.idle_timeout = self.suspend_timeout = 0.0
        self.pid = 0
        self._last_seen_running = time.monotonic()
        self._changed, self._settle = changed, settle
        self._control: asyncio.StreamWriter | None = None
        self._numbers = count()
        self._answers: dict[int, asyncio.Future[bool]] = {}
        self._settling: set[asyncio.Task[None]] = set()
        self._imported: dict[str, float] = {}
        self._stderr_tail = b""
        self._cause: str | None = None

    async def run(self, environment: Mapping[str, str], stderr: int) -> None:
        """Run the process to its end, then tell its claimants why it ended."""
        try:
            self.folder.mkdir()
            status = await self._run(environment, stderr)
            how = self._cause or _describe_exit(status)
        except OSError as failure:
            how = f"could not be started ({failure})"
        self.kill()
        self.obituary = f"{how}\n{self._stderr_tail.decode(errors='replace')}".strip()
        shutil.rmtree(self.folder, ignore_errors=True)
        for lease in self.leases.values():
            if self.listening and not lease.abandoned:
                lease.claimant.write(protocol.encode(self.death_notice(lease.rank)))
        self._changed()

    def adopt(self, options: Options) -> None:
        self.idle_timeout = options["gpu.worker.idle-timeout"]
        self.suspend_timeout = options["gpu.worker.suspend-timeout"]

    @property
    def clears_card(self) -> bool:
        return any(lease.clears_card for lease in self.leases.values())

    async def shrink(self, cached: int, *, is_urgent: bool) -> bool:
        """Have it cut its cache to `cached` bytes and, if urgent, drop unused models. True if that helped."""
        number = next(self._numbers)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self._tell({"type": "shrink", "number": number, "bytes": cached, "is_urgent": is_urgent})
        await asyncio.wait([answer], timeout=_SHRINK_SECONDS)
        del self._answers[number]
        return answer.done() and answer.result()

    def death_notice(self, rank: int | None) -> Header:
        if rank is None:
            return protocol.error_header(WorkerError(f"The device worker {self.obituary}"))
        return protocol.error_header(GangError(f"The process of rank {rank} {self.obituary}"))

    def kill(self, cause: str | None = None) -> None:
        """End the worker and whatever it has started."""
        self.retired = True
        self._cause = self._cause or cause
        if self.pid and self.obituary is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def kill_if_suspended(self) -> None:
        """A stopped worker would keep its sessions waiting for ever."""
        if not self.pid or not processes.is_stopped(self.pid):
            self._last_seen_running = time.monotonic()
        elif time.monotonic() - self._last_seen_running > self.suspend_timeout:
            self.kill(f"was suspended (SIGSTOP) for {self.suspend_timeout:g} s, and has been killed.")

    def is_stale(self) -> bool:
        """Whether a module has changed since the session that may have imported it began."""
        try:
            return any(os.stat(file).st_ctime > since for file, since in self._imported.items())
        except OSError:
            return True

    async def _run(self, environment: Mapping[str, str], stderr: int) -> int:
        ours, theirs = socket.socketpair()
        errors, errors_entry = os.pipe()
        arguments = map(str, (self.folder, theirs.fileno(), os.getpid(), *self._preloaded))
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-u", "-m", "flink_gpu.worker.server", *arguments),
                env=environment,
                stderr=errors_entry,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        finally:
            theirs.close()
            os.close(errors_entry)
        self.pid = process.pid
        if self.retired:
            self.kill()
        loop = asyncio.get_running_loop()
        os.set_blocking(errors, False)
        loop.add_reader(errors, self._forward_stderr, errors, stderr)
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        self._control = writer
        reports = asyncio.create_task(self._follow(reader))
        status = await process.wait()
        self._forward_stderr(errors, stderr)
        loop.remove_reader(errors)
        os.close(errors)
        reports.cancel()
        writer.close()
        return status

    def _forward_stderr(self, source: int, target: int) -> None:
        with suppress(OSError):
            text = os.read(source, 1 << 16)
            if not text:
                asyncio.get_running_loop().remove_reader(source)
            self._stderr_tail = (self._stderr_tail + text)[-_STDERR_TAIL_BYTES:]
            os.write(target, text)

    async def _follow(self, reader: asyncio.StreamReader) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                self._note(await receive(reader))
                self._changed()

    def _note(self, report: Header) -> None:
        if report["type"] == "listening":
            self.listening = True
        elif report["type"] == "began":
            self._stderr_tail = b""
            if lease := self.leases.get(report["lease"]):
                lease.running = True
        elif report["type"] == "cached":
            self.cached = report["bytes"]
        elif report["type"] == "flags":
            self.has_changed_flags = report["changed"]
        elif report["type"] == "answer":
            if answer := self._answers.get(report["number"]):
                answer.set_result(report["value"])
        elif report["type"] in ("claim", "reclaim"):
            task = asyncio.create_task(self._answer(report))
            self._settling.add(task)
            task.add_done_callback(self._settling.discard)
        else:
            since = min((lease.granted for lease in self.leases.values()), default=time.time())
            for file in report["files"]:
                if file not in self._imported and os.path.exists(file):
                    self._imported[file] = since
            self.holds = set(report["holds"])
            self.retired |= not report["healthy"]
            self.release(report["lease"])

    async def _answer(self, request: Header) -> None:
        self._tell(
            {"type": "answer", "number": request["number"], "value": await self._settle(self, request)}
        )

    def _tell(self, message: Header) -> None:
        if self._control is not None and not self._control.is_closing():
            self._control.write(protocol.encode(message))

    def release(self, number: int) -> None:
        self.leases.pop(number, None)
        self.idle_since = time.monotonic()


def _describe_exit(status: int) -> str:
    if status >= 0:
        return (
            f"exited with code {status}. Look for os._exit, or a library that calls exit(), in the function."
        )
    if -status == signal.SIGKILL:
        return "was killed (SIGKILL). If memory ran out, lower gpu.cache.host-limit or gpu.batch.size."
    return (
        f"crashed ({signal.strsignal(-status)}). Pass isolated=True to keep such a function away from "
        "other jobs."
    )
