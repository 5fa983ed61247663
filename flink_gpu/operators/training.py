"""`train`: the user's torch loop on every rank of a gang."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pyflink.table import Table

from flink_gpu.checks import check_flag, check_seed, check_text
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.compute.training import checkpoints
from flink_gpu.compute.training.context import INPUT, OTHER_TABLE, Context
from flink_gpu.compute.training.running import load_result, run_loop
from flink_gpu.distributed.gang import Gang
from flink_gpu.errors import StorageError, UsageError
from flink_gpu.operators.flow import RowInput, bridge_of, flow_of, manifest_of
from flink_gpu.operators.local_rank import run_here
from flink_gpu.operators.mapping import name_of
from flink_gpu.operators.progress import LogRecord, ProgressDisplay
from flink_gpu.operators.training_calls import TrainingCall
from flink_gpu.operators.training_jobs import TrainingJob
from flink_gpu.storage.paths import Location
from flink_gpu.worker.functions import is_generator


def train(
    table: Table,
    loop: Callable[[Context], Any],
    *,
    tables: Mapping[str, Table] | None = None,
    workers: int | None = None,
    device: str | None = None,
    seed: int = 0,
    output: Location | None = None,
    resume: bool = True,
    restarts: int | None = None,
    timeout: float | None = None,
    progress: bool | None = None,
    on_log: Callable[[LogRecord], None] | None = None,
    in_process: bool = False,
) -> list[Any]:
    """Run `loop(ctx)` on `workers` ranks at once, now, and return each rank's result with tensors on the CPU.

    A persisted table can be read for any number of epochs. Any other table is computed while the ranks
    train, passes once, and is stored nowhere. On an unbounded table, this is `start_training` and its `wait`.

    Args:
        tables: Further tables that end, for `ctx.batches(table=name)`, such as the rows to validate on.
        workers: The number of ranks, each a process. Unset, one for each GPU, up to the environment's
            parallelism; on the CPU, the parallelism.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`. Unset, the option `gpu.device`.
        seed: Seeds the random generators on every rank, and the shuffling.
        output: A folder or URI for checkpoints and TensorBoard files, which the TaskManagers must also see.
            Unset, checkpoints last only until this call returns.
        resume: Whether `ctx.resume` finds the checkpoints that earlier calls left in `output`.
        restarts: How often all ranks start again after a failure. `ctx.resume` finds their checkpoint.
            Unset, never; on an unbounded table, as Flink's restart strategy says.
        timeout: Seconds that ranks wait for one that has stalled. Unset, `gpu.gang.stall-timeout`.
        progress: Whether to show progress. Unset, only in a terminal or notebook.
        on_log: Called on the client with each `ctx.log`.
        in_process: Run one rank in this process, where a debugger can stop the loop.
    """
    bridge_of(table)
    check_loop(loop)
    seed, is_unbounded = check_seed(seed), not in_process and not _ends(table)
    request = loop_request(output, resume, restarts if is_unbounded or restarts is not None else 0)
    call = TrainingCall(request, ProgressDisplay(progress, on_log), workers, device, timeout)
    if check_flag(in_process, "in_process") and ((workers or 1) > 1 or restarts or timeout):
        raise UsageError("in_process runs one rank once. Leave out workers, restarts and timeout.")
    if is_unbounded:
        with _started(table, loop, call, seed, tables, savepoint=None, outlives_client=False) as job:
            return job.wait()
    with call.display:
        return run_training(table, loop, call, seed, tables=tables, in_process=in_process)


def start_training(
    table: Table,
    loop: Callable[[Context], Any],
    *,
    tables: Mapping[str, Table] | None = None,
    savepoint: Location | None = None,
    workers: int | None = None,
    device: str | None = None,
    seed: int = 0,
    output: Location | None = None,
    resume: bool = True,
    restarts: int | None = None,
    timeout: float | None = None,
    progress: bool = False,
    on_log: Callable[[LogRecord], None] | None = None,
) -> TrainingJob:
    """Run `loop(ctx)` on a stream, in a job that goes on after this returns. The rest is as in `train`.

    What the loop gives to `ctx.resume` is part of Flink's checkpoints, so that each row is learned once.

    Args:
        savepoint: A savepoint or retained checkpoint to go on from, on any number of workers.
        resume: Without one, whether to go on from the newest that an earlier job left in `output`.
    """
    bridge_of(table)
    check_loop(loop)
    call = TrainingCall(
        loop_request(output, resume, restarts), ProgressDisplay(progress, on_log), workers, device, timeout
    )
    return _started(
        table, loop, call, check_seed(seed), tables, savepoint=savepoint, outlives_client=output is not None
    )


def _started(
    table: Table,
    loop: Callable[[Context], Any],
    call: TrainingCall,
    seed: int,
    tables: Mapping[str, Table] | None,
    **options: Any,
) -> TrainingJob:
    def body(gang: Gang, request: TrainingRequest) -> bytes:
        return run_loop(gang, loop, seed=seed, folder=request.output)

    name, inputs = f"train({name_of(loop)})", _other_tables(tables)
    return TrainingJob(name, call, body, table, inputs=inputs, load=load_result, **options)


def _ends(table: Table) -> bool:
    source = flow_of(table).sessions[0].source
    return not isinstance(source, RowInput) or bridge_of(table).jvm.planning.TableBridge.ends(source.rows)


def _other_tables(tables: Mapping[str, Table] | None) -> dict[str, Table]:
    if not isinstance(tables, Mapping | None):
        raise UsageError('tables maps names to tables, as in tables={"valid": valid}.')
    return {
        OTHER_TABLE + check_text(name, "A name in tables"): table for name, table in (tables or {}).items()
    }


def loop_request(output: Location | None, resume: bool, restarts: int | None) -> TrainingRequest:
    """The request, with its output folder made."""
    request = TrainingRequest.checked(output, resume, restarts)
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
    *,
    tables: Mapping[str, Table] | None = None,
    in_process: bool = False,
) -> list[Any]:
    folder, is_stored = call.request.output, manifest_of(table) is not None
    earlier = 0 if call.request.resume or folder is None else checkpoints.last_number(folder)
    inputs, stream = (
        _other_tables(tables) | ({INPUT: table} if is_stored else {}),
        None if is_stored else table,
    )
    body = partial(run_loop, loop=loop, seed=seed, folder=folder, trial=trial, resumes_after=earlier)
    if in_process:
        with call.display.run(folder) as show:
            return [load_result(run_here(body, inputs, stream, call.device, show))]
    name = f"train({name_of(loop)})"
    results = call.run(name, lambda gang, _: body(gang), inputs=inputs, stream=stream, default_group=True)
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
