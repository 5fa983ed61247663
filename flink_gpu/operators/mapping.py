"""`map_batches` and `flat_map_batches`: the user's function on batches of a table's columns."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pyflink.table.types import DataType

from flink_gpu.checks import check_choice, check_count, check_text
from flink_gpu.errors import StorageError, UsageError
from flink_gpu.operators.flow import (
    SAME_PARALLELISM,
    Placement,
    TableOrStream,
    add_stage,
    bridge_behind,
    schema_of_table,
)
from flink_gpu.operators.pyflink_internals import type_text
from flink_gpu.runtime.blobs import Blob, pack
from flink_gpu.runtime.error_text import first_line
from flink_gpu.runtime.types import SqlType, parse_type, select_columns
from flink_gpu.worker.functions import is_generator
from flink_gpu.worker.inference import is_module
from flink_gpu.worker.plan import LIBRARIES, Shape, Stage

Outputs = Mapping[str, str | DataType]


def map_batches(
    table: TableOrStream,
    fn: Callable[..., Any],
    *,
    inputs: Sequence[str],
    outputs: Outputs,
    constants: Mapping[str, Any] | None = None,
    library: str | None = None,
    device: str | None = None,
    isolated: bool = False,
    keep: bool = False,
    parallelism: int | None = None,
    batch_size: int | None = None,
    on_error: str = "raise",
    error_column: str | None = None,
    uid: str | None = None,
) -> TableOrStream:
    """The table's columns, plus or replaced by what `fn` computes from `inputs`. Lazy.

    Numbers arrive as 1-D arrays, vectors as one 2-D array, nested arrays of one shape with more
    dimensions, and other columns as lists. A row with a NULL input is not shown to `fn` and gets NULL
    outputs.

    Args:
        table: A Table, or a typed DataStream, which gives a DataStream of rows.
        fn: A function, a class (built once for each worker and job) or a `torch.nn.Module`. It takes
            the inputs by position and returns an array for each output: alone, in a tuple or in a dict.
        outputs: Each output's name and SQL type.
        constants: Keyword arguments for `fn`. Arrays are moved to the device once. A class takes
            those that its constructor names there, and the `torch.device` if it names `device`.
        library: `"array"` (NumPy, or CuPy on a GPU), `"torch"`, `"pandas"` for Series, or `"arrow"` for
            any type untouched, NULLs included. Unset, torch for a module and array otherwise.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`. Unset, the option `gpu.device`.
        isolated: Give each subtask a process of its own, for code that holds the GIL or may crash.
        keep: Let later jobs use the same instance and constants, for a model that is slow to load. Whatever
            it has read from files then stays as it was.
        parallelism: Deal the rows to this many subtasks first, which loses their order.
        batch_size: Give `fn` exactly this many rows, except at the end of the input or at a flush.
        on_error: `"null"` gives each row that `fn` fails on NULL outputs, instead of failing the job.
        error_column: With that, the name of one more output, which holds such a row's error.
        uid: Flink's uid for the operator.
    """
    if is_generator(fn):
        raise UsageError(f"{name_of(fn)} is a generator. Use flat_map_batches for it.")
    stage = checked_stage(table, fn, "map", inputs, outputs, constants, library, keep)
    stage = with_batching(stage, batch_size, on_error, error_column, uid)
    return add_stage(table, stage, Placement(device, isolated), _dealt_to(parallelism))


def flat_map_batches(
    table: TableOrStream,
    fn: Callable[..., Any],
    *,
    inputs: Sequence[str],
    outputs: Outputs,
    constants: Mapping[str, Any] | None = None,
    library: str | None = None,
    device: str | None = None,
    isolated: bool | None = None,
    keep: bool = False,
    parallelism: int | None = None,
    batch_size: int | None = None,
    uid: str | None = None,
) -> TableOrStream:
    """A table of the `outputs` only, with as many rows as `fn` returns or yields. Lazy.

    The arguments are those of `map_batches`. A generator's defaults differ: it runs on the CPU, in a
    process of its own for each subtask, and its input is dealt to all of the environment's subtasks.
    """
    stage = checked_stage(table, fn, "flat", inputs, outputs, constants, library, keep)
    stage = with_batching(stage, batch_size, "raise", None, uid)
    if is_generator(fn):
        device, isolated = device or "cpu", isolated is not False
        if parallelism is None and (default := bridge_behind(table).parallelism()) > 1:
            parallelism = default
    return add_stage(table, stage, Placement(device, bool(isolated)), _dealt_to(parallelism))


def function_stage(
    fn: Callable[..., Any],
    shape: Shape,
    inputs: Sequence[str],
    outputs: Outputs,
    constants: Mapping[str, Any] | None,
    library: str | None,
    keep: bool,
) -> Stage:
    if not callable(fn):
        raise UsageError(f"A function, class or torch module is needed, not a {type(fn).__name__}.")
    library = check_choice(
        library or ("torch" if _is_module_or_its_class(fn) else "array"), "library", LIBRARIES
    )
    if not isinstance(outputs, Mapping) or not outputs or not all(isinstance(key, str) for key in outputs):
        raise UsageError('outputs maps each new column to its type, as in {"score": "FLOAT"}.')
    return Stage(
        name=name_of(fn),
        inputs=list(inputs),
        outputs={name: output_type(declared) for name, declared in outputs.items()},
        shape=shape,
        library=library,
        keep=bool(keep),
        pickled=pickle_function(name_of(fn), (fn, dict(constants or {}))),
    )


def with_batching(
    stage: Stage, batch_size: int | None, on_error: str, error_column: str | None, uid: str | None
) -> Stage:
    on_error = check_choice(on_error, "on_error", ("raise", "null"))
    error_column = None if error_column is None else check_text(error_column, "error_column")
    if error_column is not None and on_error != "null":
        raise UsageError('error_column is only filled with on_error="null". Pass that too.')
    if error_column in stage.outputs:
        raise UsageError(f"The error column {error_column!r} is an output too. Rename it.")
    required = [name for name, type_ in stage.outputs.items() if not type_.nullable]
    if required and on_error == "null":
        raise UsageError(
            f"Output {required[0]!r} is declared NOT NULL, but a bad row gets NULL. Remove NOT NULL."
        )
    return replace(
        stage,
        outputs=stage.outputs | ({} if error_column is None else {error_column: parse_type("STRING")}),
        batch_size=None if batch_size is None else check_count(batch_size, "batch_size"),
        on_error=on_error,
        error_column=error_column,
        uid=None if uid is None else check_text(uid, "uid"),
    )


def output_type(declared: str | DataType) -> SqlType:
    if isinstance(declared, DataType):
        declared = type_text(declared)
    if not isinstance(declared, str):
        raise UsageError(f"{declared!r} is not a SQL type. Write one such as 'DOUBLE' or 'ARRAY<FLOAT>'.")
    return parse_type(declared)


def pickle_function(name: str, value: object) -> Blob:
    try:
        return pack(value)
    except StorageError:
        raise
    except Exception as failure:
        raise UsageError(
            f"{name} cannot be sent to the workers: {first_line(failure)}\nLet it refer to no table, "
            "environment, open file or lock. A class can make such things in its constructor, on the worker."
        ) from None


def name_of(fn: object) -> str:
    name = getattr(fn, "__name__", type(fn).__name__)
    return "lambda" if name == "<lambda>" else name


def _is_module_or_its_class(fn: object) -> bool:
    bases = fn.__mro__ if inspect.isclass(fn) else ()
    return is_module(fn) or any(base.__module__ == "torch.nn.modules.module" for base in bases)


def _dealt_to(parallelism: int | None) -> int:
    return SAME_PARALLELISM if parallelism is None else check_count(parallelism, "parallelism")


def checked_stage(
    table: TableOrStream,
    fn: Callable[..., Any],
    shape: Shape,
    inputs: Sequence[str],
    outputs: Outputs,
    constants: Mapping[str, Any] | None,
    library: str | None,
    keep: bool,
) -> Stage:
    if not select_columns(schema_of_table(table), inputs):
        raise UsageError("inputs is empty. Name at least one column, so that the function knows its rows.")
    stage = function_stage(fn, shape, inputs, outputs, constants, library, keep)
    if shape == "map" and stage.library != "arrow":
        schema = schema_of_table(table)
        required = [name for name, type_ in stage.outputs.items() if not type_.nullable]
        if required and any(schema[name].nullable for name in inputs):
            raise UsageError(
                f"Output {required[0]!r} is declared NOT NULL, but a row with a NULL input gets NULL "
                "outputs. Remove NOT NULL."
            )
    if inspect.isfunction(fn):
        try:
            inspect.signature(fn, follow_wrapped=False).bind(*inputs, **(constants or {}))
        except TypeError as mismatch:
            raise UsageError(
                f"{stage.name} cannot take the inputs {list(inputs)} and the constants "
                f"{list(constants or {})}: {mismatch}."
            ) from None
    return stage
