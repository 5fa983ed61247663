"""`train`: the user's torch loop on every rank of a gang."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from pyflink.table import Table

from flink_gpu.checks import check_count, check_seed
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.compute.training import checkpoints
from flink_gpu.compute.training.context import INPUT, Context
from flink_gpu.compute.training.running import load_result, run_loop
from flink_gpu.errors import StorageError, UsageError
from flink_gpu.operators.flow import bridge_of, manifest_of
from flink_gpu.operators.mapping import name_of
from flink_gpu.operators.progress import LogRecord, ProgressDisplay
from flink_gpu.operators.training_calls import TrainingCall
from flink_gpu.storage.paths import Location
from flink_gpu.worker.functions import is_generator


def train(
    table: Table,
    loop: Callable[[Context], Any],
    *,
    workers: int | None = None,
    device: str | None = None,
    seed: int = 0,
    output: Location | None = None,
    resume: bool = True,
    restarts: int = 0,
    timeout: float | None = None,
    progress: bool | None = None,
    on_log: Callable[[LogRecord], None] | None = None,
) -> list[Any]:
    """Run `loop(ctx)` on `workers` ranks at once, now, and return each rank's result with tensors on the CPU.

    A persisted table can be read for any number of epochs. Any other table is computed while the ranks
    train, passes once, and is stored nowhere.

    Args:
        workers: The number of ranks, each a process. Unset, one for each GPU, up to the environment's
            parallelism; on the CPU, the parallelism.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`. Unset, the option `gpu.device`.
        seed: Seeds the random generators on every rank, and the shuffling.
        output: A folder or URI for checkpoints and TensorBoard files, which the TaskManagers must also see.
            Unset, checkpoints last only until this call returns.
        resume: Whether `ctx.resume` finds the checkpoints that earlier calls left in `output`.
        restarts: How often all ranks start again after a failure. `ctx.resume` finds their checkpoint.
        timeout: Seconds that ranks wait for one that has stalled. Unset, `gpu.gang.stall-timeout`.
        progress: Whether to show progress. Unset, only in a terminal or notebook.
        on_log: Called on the client with each `ctx.log`.
    """
    bridge_of(table)
    check_loop(loop)
    request, display = loop_request(output, resume, restarts), ProgressDisplay(progress, on_log)
    call = TrainingCall(request, display, workers, device, timeout)
    with display:
        return run_training(table, loop, call, check_seed(seed))


def loop_request(output: Location | None, resume: bool, restarts: int) -> TrainingRequest:
    """The request, with its output folder made."""
    request = TrainingRequest.checked(output, resume, check_count(restarts, "restarts", 0))
    try:
        if request.output is not None:
            request.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"The output folder {request.output} cannot be made: {error.strerror}.") from None
    return request


def run_training(
    table: Table,
    loop: Callable[[Context], Any],
    call: TrainingCall,
    seed: int,
    trial: Mapping[str, Any] | None = None,
) -> list[Any]:
    folder, is_stored = call.request.output, manifest_of(table) is not None
    earlier = 0 if call.request.resume or folder is None else checkpoints.last_number(folder)
    results = call.run(
        f"train({name_of(loop)})",
        lambda gang, _: run_loop(gang, loop, seed=seed, folder=folder, trial=trial, resumes_after=earlier),
        inputs={INPUT: table} if is_stored else None,
        stream=None if is_stored else table,
        default_group=True,
    )
    return list(map(load_result, results))


def check_loop(loop: Any) -> None:
    if not callable(loop) or is_generator(loop) or inspect.iscoroutinefunction(loop):
        raise UsageError(f"The loop must be a plain function that takes ctx, but {name_of(loop)} is not.")
    if not accepts(loop, 1):
        raise UsageError(
            f"The loop is called with ctx alone, but {name_of(loop)} takes {inspect.signature(loop)}.\n"
            "Bind other arguments with functools.partial. A sweep's parameters are in ctx.trial."
        )


def accepts(function: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:
        pass  # Some built-in callables have no signature.
    return True
