"""`train`: the user's torch loop on every rank of a gang."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pyflink.table import Table

from flink_gpu.compute.training import checkpoints
from flink_gpu.compute.training.context import INPUT, Context
from flink_gpu.compute.training.running import load_result, run_loop
from flink_gpu.errors import StorageError, UsageError
from flink_gpu.operators.flow import bridge_of, manifest_of
from flink_gpu.operators.gang import run_gang
from flink_gpu.operators.mapping import name_of
from flink_gpu.operators.progress import LogRecord, Progress
from flink_gpu.storage.paths import AnyPath, Location, locate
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
    settings = Settings(device=device, seed=seed, resume=resume, restarts=restarts, timeout=timeout)
    folder = make_folder(output)
    with Progress(progress, on_log) as display, display.run(folder) as on_event:
        return run_training(table, loop, workers, settings, folder, on_event)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments that `train` and `sweep` share."""

    device: str | None
    seed: int
    resume: bool
    restarts: int
    timeout: float | None

    def __post_init__(self) -> None:
        for name in ("seed", "restarts"):
            value = getattr(self, name)
            if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 <= value < 2**63:
                raise UsageError(f"{name} must be a whole number that is not negative, not {value!r}.")
        if self.timeout is not None and not (
            isinstance(self.timeout, int | float) and 0 < self.timeout < 1e9
        ):
            raise UsageError(f"timeout must be a positive number of seconds, not {self.timeout!r}.")


def run_training(
    table: Table,
    loop: Callable[[Context], Any],
    workers: int | None,
    settings: Settings,
    folder: AnyPath | None,
    on_event: Callable[[dict], None],
    trial: Mapping[str, Any] | None = None,
) -> list[Any]:
    is_stored = manifest_of(table) is not None
    earlier = 0 if settings.resume or folder is None else checkpoints.last_number(folder)
    result = run_gang(
        partial(
            run_loop, loop=loop, seed=int(settings.seed), folder=folder, trial=trial, resumes_after=earlier
        ),
        name=f"train({name_of(loop)})",
        inputs={INPUT: table} if is_stored else None,
        stream=None if is_stored else table,
        workers=workers,
        device=settings.device,
        default_group=True,
        clears_card=True,
        timeout=settings.timeout,
        restarts=int(settings.restarts),
        on_event=lambda _, event: on_event(event),
    )
    return [load_result(content) for content in result.values]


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


def make_folder(output: Location | None) -> AnyPath | None:
    if output is None:
        return None
    folder = locate(output, "output")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"The output folder {folder} cannot be made: {error.strerror}.") from None
    return folder
