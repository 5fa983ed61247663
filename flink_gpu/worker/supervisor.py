"""The process that owns one JVM's workers: it chooses devices, lends workers and cleans up.

It runs no user code and imports nothing heavy, so it can always act, even when a worker is stuck
holding its GIL. It exits, with its workers and its folder, when the JVM does.
"""

from __future__ import annotations

import asyncio
import fcntl
import json
import os
import shutil
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from flink_gpu import __version__
from flink_gpu.errors import FlinkGpuError, SetupError, WorkerError
from flink_gpu.runtime import discovery, processes
from flink_gpu.runtime.dispatch import Decision, choose_device, usable_gpus
from flink_gpu.runtime.options import Options
from flink_gpu.worker import cards, crowding, protocol
from flink_gpu.worker.child import Child, Loan, receive
from flink_gpu.worker.protocol import Header

TICK_SECONDS = 0.1
CANCEL_GRACE_SECONDS = {"exclusive": 0.5, "shared": 2.0}
# A card may have been full, or its driver busy, so a failed probe is only believed for this long.
REPROBE_SECONDS = 5.0
EXIT_WHEN_IDLE_SECONDS = 30.0


class Supervisor:
    def __init__(self, folder: Path, owner: int, stderr: int, exits_when_idle: bool) -> None:
        self._folder, self._owner, self._stderr = folder, owner, stderr
        self._owner_start = processes.start_time(owner)
        self._children: list[Child] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._numbers = count()
        self._change = asyncio.Event()
        self._gpus: dict[str, tuple[list[discovery.DeviceInfo], float]] = {}
        self._probing = asyncio.Lock()
        self._exits_when_idle, self._busy_at, self._claimants = exits_when_idle, time.monotonic(), 0
        self._announced: set[Decision] = set()
        self._stopping = False

    async def run(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, setattr, self, "_stopping", True)
        server = await asyncio.start_unix_server(self._serve, self._folder / "pool.sock")
        while not self._stopping and self._owner_start == processes.start_time(self._owner) is not None:
            self._reap()
            await asyncio.sleep(TICK_SECONDS)
        server.close()
        self._stopping = True
        for child in self._children:
            child.kill()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=10)

    def _reap(self) -> None:
        self._children = [child for child in self._children if child.obituary is None]
        if self._children or self._claimants:
            self._busy_at = time.monotonic()
        # Its folder holds one job's archives and packages, which no later job may want.
        self._stopping |= self._exits_when_idle and time.monotonic() - self._busy_at > EXIT_WHEN_IDLE_SECONDS
        for child in self._children:
            child.kill_if_suspended()
            idle = time.monotonic() - child.idle_since > child.idle_timeout
            # A retired worker drains: only sessions that will never end may be left.
            if all(lease.abandoned for lease in child.leases.values()) and (
                child.retired or (idle and not child.leases)
            ):
                child.kill()
        if (spare := crowding.worker_to_end(self._children)) is not None:
            spare.kill()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._claimants += 1
        try:
            if protocol.is_same_user(writer.get_extra_info("socket")):
                request = await receive(reader)
                _check_versions(request)
                if request["type"] == "prepare":
                    await self._prepare(Options(request["options"]))
                else:
                    await self._lend(request, reader, writer)
        except FlinkGpuError as failure:
            writer.write(protocol.encode(protocol.error_header(failure)))
        except (AttributeError, LookupError, TypeError, ValueError) as failure:
            nonsense = WorkerError(f"The request for a worker makes no sense: {failure!r}")
            writer.write(protocol.encode(protocol.error_header(nonsense)))
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            self._claimants -= 1
            writer.close()

    async def _prepare(self, options: Options) -> None:
        """Start a worker with torch, for whichever session first wants the default device."""
        asked, environment = options["gpu.device"], _environment(None)
        gpus = [] if asked == "cpu" else await self._find_gpus(options, environment, None)
        if not self._children:
            card = _card(str(choose_device(asked, lambda: gpus).device), environment)
            self._start(None, card, environment).adopt(options)

    async def _lend(
        self, request: Header, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        needs, options, index = request["needs"], Options(request["options"]), request["task"]["index"]
        asked = needs.get("device") or options["gpu.device"]
        granted = request.get("gpus")
        environment = _environment(granted)
        on_cpu = asked == "cpu" or (asked == "auto" and needs.get("stay_on_cpu"))
        gpus = [] if on_cpu else await self._find_gpus(options, environment, granted)
        await self._until(lambda: not any(map(_is_settling, self._children)))

        # No waiting from here until the lease is recorded, so that the load stays true.
        exclusive = bool(needs.get("exclusive"))
        busy = [child for child in self._children if any(held.exclusive for held in child.leases.values())]
        decision = choose_device(
            asked,
            lambda: gpus,
            needs_cupy=bool(needs.get("cupy")),
            stay_on_cpu=needs.get("stay_on_cpu"),
            subtask=index,
            load=Counter(child.device for child in busy) if exclusive else None,
        )
        device = str(decision.device)
        card, job = _card(device, environment), request["task"]["job"]
        key = json.dumps([card, request["code"], needs.get("paths")])
        wanted = needs["blocks"][index] if "blocks" in needs else ()
        rank = index if needs.get("gang") else None
        warm = self._pick(key, exclusive, job, set(wanted), rank)
        child = warm or self._spare(card) or self._start(key, card, environment)
        child.key = key
        child.adopt(options)
        child.last_rank = child.last_rank if rank is None else rank
        lease = Loan(next(self._numbers), exclusive, writer, rank, job, bool(needs.get("clears_card")))
        child.leases[lease.number] = lease
        try:
            await self._await_start(child, options["gpu.worker.start-timeout"])
            grant = {
                "type": "grant",
                "socket": str(child.folder / "sock"),
                "lease": lease.number,
                "cold": warm is None,
                "request": asked,
                "device": device,
                "reason": decision.reason,
                "is_fallback": decision.is_fallback,
                "announce": decision not in self._announced,
                "cards": [gpu.uuid for gpu in usable_gpus(asked, gpus)],
            }
            self._announced.add(decision)
            writer.write(protocol.encode(grant))
            await reader.read()
        finally:
            await self._take_back(child, lease)

    def _pick(self, key: str, exclusive: bool, job: str, wanted: set[str], rank: int | None) -> Child | None:
        """The worker that ordinary sessions share now, else the idle one with most of the blocks."""
        candidates = [child for child in self._children if child.key == key and not child.retired]
        for child in candidates:
            child.retired = child.is_stale()
        candidates = [child for child in candidates if not child.retired]
        if not exclusive:
            for child in candidates:
                jobs = {lease.job for lease in child.leases.values() if not lease.exclusive}
                # Another job must not compute under the torch flags that this one has set.
                if jobs and (job in jobs or not child.has_changed_flags):
                    return child
        idle = [child for child in candidates if not child.leases]
        # Ties keep each worker in its role, with the imports and cache that go with it.
        idle = idle[::-1] if exclusive else idle

        def fitness(child: Child) -> tuple[int, bool]:
            # A process that has its rank again can go on with the last gang's group.
            was_rank = rank is not None and child.last_rank == rank
            return len(child.holds & wanted), was_rank

        return max(idle, key=fitness, default=None)

    def _spare(self, card: tuple[str, str | None]) -> Child | None:
        unused = (child for child in self._children if child.key is None and not child.retired)
        return next((child for child in unused if child.card == card), None)

    def _start(self, key: str | None, card: tuple[str, str | None], environment: dict[str, str]) -> Child:
        if self._stopping:
            raise WorkerError("The workers are shutting down.")
        folder = self._folder / f"{os.getpid()}-{next(self._numbers)}"
        child = Child(
            key, card, folder, self._notify, lambda who, asked: cards.answer(who, asked, self._children)
        )
        self._children.append(child)
        task = asyncio.create_task(child.run(environment, self._stderr))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return child

    async def _await_start(self, child: Child, timeout: float) -> None:
        if not await self._until(lambda: child.listening or child.obituary is not None, timeout):
            child.kill()
            raise WorkerError(
                f"A device worker did not start within {timeout:g} s. Raise gpu.worker.start-timeout if "
                "the machine is overloaded."
            )
        if not child.listening:
            raise SetupError(
                f"A device worker, run by {sys.executable}, failed to start: it {child.obituary}"
            )

    async def _take_back(self, child: Child, lease: Loan) -> None:
        """A thread cannot be killed, so a session that outlives its claimant costs the worker."""
        if not lease.running:
            child.release(lease.number)
        lease.abandoned = True
        grace = CANCEL_GRACE_SECONDS["exclusive" if lease.exclusive else "shared"]
        if not await self._until(lambda: lease.number not in child.leases or child.retired, grace):
            child.retired = True
        self._notify()

    async def _find_gpus(
        self, options: Options, environment: dict[str, str], granted: list[str] | None
    ) -> list[discovery.DeviceInfo]:
        if granted == []:
            return discovery.no_gpu(
                "Flink manages the external resource gpu, and gave this TaskManager none; its log says why"
            )
        if simulated := options["gpu.testing.simulated-gpus"]:
            gpus = discovery.simulated_gpus(simulated)
            return [gpu for gpu in gpus if not granted or gpu.name.partition(":")[2] in granted]
        async with self._probing:
            visible = repr(environment.get("CUDA_VISIBLE_DEVICES"))
            gpus, probed_at = self._gpus.get(visible, ([], 0.0))
            is_due = time.monotonic() - probed_at > REPROBE_SECONDS
            if not gpus or (is_due and any(gpu.may_recover for gpu in gpus)):
                gpus = await asyncio.to_thread(discovery.find_gpus, environment)
                self._gpus[visible] = gpus, time.monotonic()
            return gpus

    def _notify(self) -> None:
        self._change.set()
        self._change = asyncio.Event()

    async def _until(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._change.wait()
        return condition()


def _environment(granted: list[str] | None) -> dict[str, str]:
    """A worker's variables. `granted` are the GPUs that Flink gave the TaskManager, if it manages them."""
    # Otherwise torch compiles some ordinary operations with Triton, which fails without a C compiler.
    environment = {"TORCH_DISABLE_NATIVE_JIT": "1", **os.environ}
    if granted is not None:
        # Flink's discovery scripts count as nvidia-smi does.
        environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(granted)
    return environment


def _card(device: str, environment: dict[str, str]) -> tuple[str, str | None]:
    """What workers of one GPU have in common. Hides the GPUs from a worker of the CPU."""
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return device, environment.get("CUDA_VISIBLE_DEVICES")


def _is_settling(child: Child) -> bool:
    """Whether it is yet to be seen if the worker survives a cancelled session."""
    return not child.retired and any(lease.abandoned for lease in child.leases.values())


def _check_versions(request: Header) -> None:
    if request["version"] != __version__:
        raise SetupError(
            f"The TaskManager's Python, {sys.executable}, has flink-gpu {__version__}, but the job was made "
            f"with {request['version']}. Install the same version on both."
        )
    here = "{}.{}".format(*sys.version_info)
    if (client := request["needs"].get("python", here)) != here:
        raise SetupError(
            f"The TaskManager's Python, {sys.executable}, is {here}, but the client's is {client}, and "
            "functions do not travel between versions. Use the same version on both."
        )


def _open_stderr(owner: int) -> int:
    """Where a person will see the workers' errors. PyFlink's own JVM writes to an unread pipe."""
    process = processes.parent_of(owner) if "_PYFLINK_CONN_INFO_PATH" in os.environ else owner
    try:
        return os.open(f"/proc/{process}/fd/2", os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return sys.stdout.fileno()


def _remove_orphaned_folders(parent: Path) -> None:
    """Clean up after supervisors that were killed together with their JVMs."""
    for lock in parent.glob("flink-gpu-*-*-*/lock"):
        with suppress(OSError, ValueError), lock.open() as file:
            pid, started = map(int, lock.parent.name.split("-")[2:4])
            if lock.stat().st_uid == os.getuid() and processes.start_time(pid) != started:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(lock.parent)


def main() -> None:
    folder, owner = Path(sys.argv[1]), int(sys.argv[2])
    with open(folder / "lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        # Ctrl-C reaches the client's whole process group, and this process must stay to clean up.
        with suppress(PermissionError):
            os.setsid()
        with suppress(OSError):
            _remove_orphaned_folders(folder.parent)
        try:
            asyncio.run(Supervisor(folder, owner, _open_stderr(owner), "--exit-when-idle" in sys.argv).run())
        finally:
            # A successor may need the name before a large folder is gone.
            with suppress(OSError):
                folder = folder.rename(f"{folder}-{os.getpid()}")
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
