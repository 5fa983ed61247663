"""A gang that learns from a stream: how it is started, and the handle by which a program follows it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from pyflink.table import Table

from flink_gpu.checks import check_number, check_path, looks_like_uri
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.distributed.gang import Event, Gang
from flink_gpu.errors import GangError, JobError, StorageError, UsageError
from flink_gpu.operators.failures import flink_failures
from flink_gpu.operators.flow import Placement, common_bridge
from flink_gpu.operators.gang import GangPlan
from flink_gpu.operators.training_calls import TrainingCall
from flink_gpu.storage.paths import AnyPath, Location

_CHECKPOINTS, _SAVEPOINTS = "flink-checkpoints", "savepoints"
_DEFAULTS = {
    "execution.checkpointing.interval": "10 s",
    "execution.checkpointing.externalized-checkpoint-retention": "RETAIN_ON_CANCELLATION",
}
_FINAL_ERRORS = ["UsageError", "DataError", "NumericalError", "SetupError", "OutOfMemoryError"]
# A barrier waits behind the rows that are on their way, so the ring holds few.
_MOST_ROWS = 8192
_POLL_SECONDS = 0.05


class TrainingJob:
    """A Flink job that learns from a stream. Leaving a `with` block cancels it.

    Attributes:
        id: Flink's id of the job.
        figures: The value that the first rank has last logged under each name.
    """

    def __init__(
        self,
        name: str,
        call: TrainingCall,
        body: Callable[[Gang, TrainingRequest], Any],
        stream: Table,
        *,
        savepoint: Location | None,
        outlives_client: bool,
        columns: Sequence[str] | None = None,
        inputs: Mapping[str, Table] | None = None,
        load: Callable[[Any], Any] | None = None,
    ) -> None:
        """Returns once the ranks are ready for rows. `load` is for the results of a user's loop."""
        self._bridge = bridge = common_bridge([stream, *(inputs or {}).values()])
        self._name, self._load, request = name, load, call.request
        self.figures: dict[str, float] = {}
        self._has_started, self._is_over, self._looking = False, threading.Event(), threading.RLock()
        self._failure: BaseException | None = None
        self._results: list[Any] | None = None
        if (jobs := bridge.jobs()).isBatch():
            raise UsageError(
                f"{name} needs checkpoints, which batch mode lacks. Use gpu.environment(streaming=True)."
            )
        with ExitStack() as stack:
            placement = Placement(call.device, isolated=True)
            self._gang = gang = GangPlan(
                bridge, lambda rank: body(rank, request), name, placement, call.workers, stack
            )
            more = {"default_group": load is not None, "timeout": call.timeout}
            manifests = gang.read(inputs or {}, "device")
            session, rows = gang.session(
                manifests, more, stream, columns, clears_card=True, through_flink=True
            )
            final_errors = _FINAL_ERRORS + ["FunctionError"] * (not request.restarts)
            session |= {"uid": "flink-gpu-training", "most_rows": _MOST_ROWS, "final_errors": final_errors}
            self._show = stack.enter_context(stack.enter_context(call.display).run(request.output))
            self._watcher = gang.watcher(self._handle)
            options = _options(request, gang.store.path_of(gang.generation), savepoint)
            with flink_failures(name):
                spec = bridge.spec(session, gang.blobs)
                self._job = bridge.jvm.jobs.StreamGangJob(
                    jobs, name, rows, spec, gang.ranks, outlives_client, *options
                )
            self._resources = stack.pop_all()
        try:
            self.id: str = bridge.wait(self._job.id(), name)
            threading.Thread(target=self._follow, name="training-job", daemon=True).start()
            if not jobs.isApplication():  # A program that is run again finds its job long started.
                self._await_start()
        except BaseException:
            self.cancel()
            raise

    def __repr__(self) -> str:
        return f"<{self._name} job {self.id}: {'running' if self.is_running else 'ended'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.cancel()

    @property
    def is_running(self) -> bool:
        return not self._job.hasEnded()

    def wait(self, timeout: float | None = None) -> list[Any]:
        """Wait for the job's end, and raise its failure. Returns each loop's result, or else Nones.

        Args:
            timeout: Seconds after which to raise TimeoutError. The job goes on.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else check_number(timeout, "timeout"))
        while self.is_running and self._failure is None:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{self._name} is still running after {timeout:g} s.")
            time.sleep(_POLL_SECONDS)
        if self._failure is not None:
            self.cancel()
            raise self._failure
        try:
            self._bridge.wait(self._job.end(), self._name)
        finally:
            self._close()
        return self._results or [None] * self._gang.ranks

    def savepoint(self, folder: Location | None = None) -> str:
        """Take a savepoint, and return its path. Unset, `folder` is Flink's setting, or lies in `output`."""
        return self._take_savepoint(folder, stops=False)

    def stop(self, folder: Location | None = None) -> str:
        """`savepoint`, after which the job ends."""
        path = self._take_savepoint(folder, stops=True)
        self.wait()
        return path

    def cancel(self) -> None:
        """End the job at once. What it has learned since its last checkpoint is dropped."""
        self._job.cancel()
        self._close()

    def _take_savepoint(self, folder: Location | None, *, stops: bool) -> str:
        if not self.is_running:
            self.wait()
            raise UsageError(f"{self._name} has ended, so it can take no savepoint.")
        try:
            return self._bridge.wait(
                self._job.savepoint(None if folder is None else _uri(folder, "folder"), stops), self._name
            )
        except JobError:
            if not self.is_running:
                self.wait()
            raise

    def _await_start(self) -> None:
        options = self._bridge.options()
        limit = options["gpu.gang.slot-timeout"] + options["gpu.worker.start-timeout"]
        deadline = time.monotonic() + limit
        while not self._has_started and self.is_running and self._failure is None:
            if time.monotonic() > deadline:
                raise GangError(
                    f"The {self._gang.ranks} ranks of {self._name} were not ready within {limit:g} s. Check "
                    "that the cluster has the slots, that its TaskManagers see gpu.persist.dir and the "
                    "output, and the job's exceptions. For a slow start, raise gpu.worker.start-timeout."
                )
            time.sleep(_POLL_SECONDS)
        if not self._has_started:
            self.wait()

    def _follow(self) -> None:
        """Deliver events, and end a job whose loops have all returned."""
        try:
            while not self._is_over.wait(_POLL_SECONDS):
                with self._looking:
                    if not self._is_over.is_set() and (self._watcher.watch() or not self.is_running):
                        return self.cancel()
        except Exception as failure:  # Such as that of `on_log`.
            self._failure = failure

    def _handle(self, event: Event) -> None:
        self._has_started |= event["kind"] == "started"
        for *_, values in event.get("points", ()) if event.get("rank") == 0 else ():
            self.figures = self.figures | {name: float(text) for name, text in values.items()}
        self._show(event)

    def _close(self) -> None:
        with self._looking, self._resources:
            if self._is_over.is_set():
                return
            self._is_over.set()
            with suppress(StorageError):
                if self._failure is None:
                    self._watcher.look()
            if self._load is not None and self._watcher.has_results:
                self._results = [self._load(value) for value, _ in self._gang.results(self._watcher, [])]


def latest_state(output: AnyPath | None) -> Path | None:
    """The newest of the checkpoints and savepoints that jobs have left in their `output`."""
    patterns = f"{_CHECKPOINTS}/*/chk-*/_metadata", f"{_SAVEPOINTS}/*/_metadata"
    found = (
        [path for pattern in patterns for path in output.glob(pattern)] if isinstance(output, Path) else []
    )
    return max(found, key=lambda path: path.stat().st_mtime_ns).parent if found else None


def _options(
    request: TrainingRequest, scratch: AnyPath, savepoint: Location | None
) -> tuple[dict[str, str], ...]:
    """Flink's options for the job: the defaults, and those that its arguments fix."""
    defaults, fixed = dict(_DEFAULTS), {}
    if isinstance(folder := request.output or scratch, Path):
        defaults["execution.checkpointing.dir"] = f"file://{folder / _CHECKPOINTS}"
    if isinstance(request.output, Path):
        defaults["execution.checkpointing.savepoint-dir"] = f"file://{request.output / _SAVEPOINTS}"
    if origin := savepoint or (request.resume and latest_state(request.output)):
        fixed["execution.state-recovery.path"] = _uri(origin, "savepoint")
    if request.restarts is not None:
        fixed |= {
            "restart-strategy.type": "fixed-delay",
            "restart-strategy.fixed-delay.attempts": str(request.restarts),
        }
    return defaults, fixed


def _uri(location: Any, name: str) -> str:
    text = check_path(location, name)
    return (
        text
        if looks_like_uri(text) or text.startswith("file:")
        else f"file://{Path(text).expanduser().absolute()}"
    )
