"""`sweep`: many trials of one loop, spread over the devices."""

from __future__ import annotations

import itertools
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from pyflink.table import Table

from flink_gpu.checks import check_count, check_seed
from flink_gpu.distributed.gang import Event
from flink_gpu.errors import FlinkGpuError, UsageError
from flink_gpu.operators.bridge import Bridge
from flink_gpu.operators.flow import FlowTable, Placement, bridge_of, flow_of, manifest_of
from flink_gpu.operators.gang import default_workers
from flink_gpu.operators.interchange import from_arrow
from flink_gpu.operators.mapping import name_of, pickle_function
from flink_gpu.operators.progress import LogRecord, ProgressDisplay, logger
from flink_gpu.operators.training import accepts, check_loop, loop_request, run_training
from flink_gpu.operators.training_calls import TrainingCall
from flink_gpu.runtime.types import schema_of
from flink_gpu.storage.paths import Location

if TYPE_CHECKING:
    from flink_gpu.compute.training.context import Context

Parameters = dict[str, Any]

_OWN_COLUMNS = ("trial", "status", "device", "seconds", "failure")


def sweep(
    table: Table | Callable[[Parameters], Table],
    loop: Callable[[Context], Any] | Callable[[Context, Parameters], Any],
    trials: Iterable[Mapping[str, Any]] | Mapping[str, Iterable[Any]],
    *,
    workers: int | None = None,
    workers_per_trial: int = 1,
    device: str | None = None,
    seed: int = 0,
    output: Location | None = None,
    resume: bool = True,
    restarts: int = 0,
    timeout: float | None = None,
    progress: bool | None = None,
    on_log: Callable[[LogRecord], None] | None = None,
) -> Table:
    """Run `loop` once for each trial, now, and return a table with a row for each.

    The columns are `trial` (its number), its parameters, what rank 0 returned (a dict's keys, or else
    `result`), `status` (`finished` or `failed`), `device`, `seconds` and `failure`. Each trial is a job of
    its own that sees every row, so one that fails or crashes does not end the others.

    Args:
        table: The input, or a function from a trial's parameters to its input.
        loop: As for `train`. It finds the parameters in `ctx.trial`, or takes them as a second argument.
        trials: A dict of parameters for each trial, or one dict of lists for all their combinations.
        workers: The number of ranks that run at once, over all trials. Unset, as for `train`.
        output: Each trial gets a folder in it. The other arguments are those of `train`.
    """
    seed, display = check_seed(seed), ProgressDisplay(progress, on_log)
    check_count(workers_per_trial, "workers_per_trial")
    if workers is not None and check_count(workers, "workers") < workers_per_trial:
        raise UsageError(f"workers_per_trial is {workers_per_trial}, which is more than workers, {workers}.")
    planned = [_Trial(number, parameters) for number, parameters in enumerate(_expand(trials))]
    one_argument = _with_parameters(loop)
    pickle_function(name_of(loop), (one_argument, [trial.parameters for trial in planned]))
    shared = TrainingCall(
        loop_request(output, resume, check_count(restarts, "restarts", 0)),
        display,
        workers_per_trial,
        device,
        timeout,
    )
    bridge, stopping = _plan_inputs(table, planned), threading.Event()

    def run(trial: _Trial) -> None:
        def observe(event: Event) -> None:
            if stopping.is_set():
                raise CancelledError
            trial.device = trial.device or event.get("device")

        assert trial.table is not None
        started, folder = time.monotonic(), shared.request.output
        request = replace(shared.request, output=folder and folder / trial.folder_name())
        call = replace(shared, request=request, trial=trial.number, observe=observe)
        try:
            trial.result = run_training(trial.table, one_argument, call, seed, trial.parameters)[0]
        except FlinkGpuError as error:
            trial.fail(error)
        trial.seconds = time.monotonic() - started

    runnable = [trial for trial in planned if trial.failure is None]
    at_once = _trials_at_once(
        bridge, runnable, workers or default_workers(bridge, Placement(device)), workers_per_trial
    )
    with display, ThreadPoolExecutor(at_once, "sweep") as pool:
        try:
            list(pool.map(run, runnable))
        finally:
            stopping.set()
    return from_arrow(bridge.t_env, _results(planned))


@dataclass
class _Trial:
    number: int
    parameters: Parameters
    table: Table | None = field(default=None, repr=False)
    result: Any = None
    device: str | None = None
    seconds: float = 0.0
    failure: str | None = None

    def fail(self, error: Exception) -> None:
        self.failure = str(error) if isinstance(error, FlinkGpuError) else f"{type(error).__name__}: {error}"
        logger.warning("Trial %d failed: %s", self.number, self.failure.partition("\n")[0])

    def folder_name(self) -> str:
        """With the parameters in it, so that a changed sweep does not resume another trial's checkpoint."""
        described = ",".join(f"{name}={_text(value)}" for name, value in self.parameters.items())
        return f"trial-{self.number}-" + re.sub(r"[^\w.,=+-]", "_", described, flags=re.ASCII)[:200]


def _expand(trials: Any) -> list[Parameters]:
    if isinstance(trials, Mapping):
        for name, values in trials.items():
            if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
                raise UsageError(f"The grid needs a list of values for {name!r}, such as [{values!r}].")
        trials = [dict(zip(trials, values, strict=True)) for values in itertools.product(*trials.values())]
    listed = list(trials) if isinstance(trials, Iterable) else []
    if not listed or not all(isinstance(trial, Mapping) for trial in listed):
        raise UsageError('trials must be a non-empty list of dicts, or a grid such as {"lr": [0.1, 0.01]}.')
    for name in itertools.chain(*listed):
        if not isinstance(name, str) or name in _OWN_COLUMNS:
            raise UsageError(
                f"A parameter cannot be called {name!r}. Use a string other than {_OWN_COLUMNS}."
            )
    return [dict(trial) for trial in listed]


def _with_parameters(loop: Any) -> Callable[[Context], Any]:
    if not callable(loop) or accepts(loop, 1) or not accepts(loop, 2):
        check_loop(loop)
        return loop

    def with_parameters(context: Context) -> Any:
        return loop(context, context.trial)

    with_parameters.__name__ = name_of(loop)
    return with_parameters


def _plan_inputs(source: Any, trials: list[_Trial]) -> Bridge:
    """Call `source` on the caller's thread, and before any trial has begun."""
    if not callable(source):
        bridge_of(source)
    errors = []
    for trial in trials:
        try:
            trial.table = FlowTable(flow_of(source(dict(trial.parameters)) if callable(source) else source))
        except Exception as error:
            if not callable(source):
                raise
            errors.append(error)
            trial.fail(error)
    if len(errors) == len(trials):
        raise errors[0]
    return bridge_of(next(trial.table for trial in trials if trial.table is not None))


def _trials_at_once(bridge: Bridge, trials: list[_Trial], workers: int, workers_per_trial: int) -> int:
    at_once = workers // workers_per_trial
    if (free := bridge.jobs().freeSlots()) is not None:
        # A trial that found no slots would fail. A pipeline takes slots for its own parallelism.
        has_pipelines = any(manifest_of(trial.table) is None for trial in trials)
        at_once = min(at_once, free // max(workers_per_trial, bridge.parallelism() if has_pipelines else 1))
    return max(1, at_once)


def _results(trials: list[_Trial]) -> pa.Table:
    def by_name(rows: list[Mapping[Any, Any]]) -> dict[str, pa.Array]:
        names = dict.fromkeys(itertools.chain(*rows))
        return {str(name): _column([row.get(name) for row in rows]) for name in names}

    def returned(result: Any) -> Mapping[Any, Any]:
        return result if isinstance(result, Mapping) else {} if result is None else {"result": result}

    columns = {"trial": pa.array([trial.number for trial in trials])} | by_name(
        [each.parameters for each in trials]
    )
    for name, column in by_name([returned(trial.result) for trial in trials]).items():
        while name in columns or name in _OWN_COLUMNS:
            name = f"result_{name}"
        columns[name] = column
    columns["status"] = pa.array(["finished" if trial.failure is None else "failed" for trial in trials])
    for name, kind in (("device", pa.string()), ("seconds", pa.float64()), ("failure", pa.string())):
        columns[name] = pa.array([getattr(trial, name) for trial in trials], kind)
    return pa.table(columns)


def _column(values: list[Any]) -> pa.Array:
    """The values under one SQL type, or else as text, so that an odd result cannot cost the whole sweep."""
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    try:
        array = pa.array(values)
        schema_of(pa.schema({"value": array.type}))
        if array.null_count < len(array):
            return array
    except (pa.ArrowException, FlinkGpuError, OverflowError, TypeError, ValueError):
        pass
    return pa.array([None if value is None else _text(value) for value in values], pa.string())


def _text(value: Any) -> str:
    return str(getattr(value, "__name__", value))
