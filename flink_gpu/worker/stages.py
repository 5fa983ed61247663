"""Applying a stage to batches: NULLs, the checks on values, and running out of memory."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from flink_gpu.errors import DataError, OutOfMemoryError
from flink_gpu.runtime import memory, metrics
from flink_gpu.runtime.batches import ArrowColumn, Batch, Column, DenseColumn, IrregularVectorError
from flink_gpu.runtime.casting import to_column
from flink_gpu.runtime.devices import CPU, Array, is_tensor, to_host
from flink_gpu.runtime.stored import is_dense
from flink_gpu.worker.context import Context
from flink_gpu.worker.functions import Function, blaming, in_library, load_function
from flink_gpu.worker.plan import Stage

_EXHAUSTED: Any = object()


class StageRunner:
    """One stage of one session. `keeps` are the columns that later stages or the sink need."""

    def __init__(self, stage: Stage, keeps: list[str], context: Context) -> None:
        self._stage, self._keeps, self._context = stage, keeps, context
        self._device = context.device
        self._function: Function | None = None
        self._widths: dict[str, int] = {}
        self._rows_done = 0
        self._gave_input_away = self._result_is_unshared = False
        self._most_rows = 2**31

    def run(self, batch: Batch) -> Iterator[Batch]:
        """The batch's results. Out of memory, it evicts, then halves, then moves to the CPU."""
        pending = [batch]
        while pending:
            piece = pending.pop()
            if piece.rows > self._most_rows:
                pending += reversed(list(piece.pieces(self._most_rows)))
                continue
            produced = self._gave_input_away = False
            try:
                for result in self._apply(piece):
                    produced = True
                    yield result
                self._rows_done += piece.rows
                continue
            except Exception as failure:
                if not memory.is_out_of_memory(failure):
                    raise
                cause = (str(failure).strip() or "allocation failed").splitlines()[0]
            # Outside the handler, the traceback no longer holds the failed attempt's arrays.
            self._recover(piece, cause, produced)
            pending.append(piece)

    def _recover(self, piece: Batch, cause: str, produced: bool) -> None:
        context, device = self._context, self._device
        problem = f"{self._stage.name} ran out of memory on {device} ({cause})"
        if produced:
            raise OutOfMemoryError(f"{problem} after it had produced rows. Lower gpu.batch.size.")
        if self._gave_input_away:
            raise OutOfMemoryError(f"{problem}. Lower gpu.batch.size, or add memory.")
        if (context.cache.device if device.is_accelerator else context.cache.host).evict():
            memory.release_unused(device)
        elif piece.rows > 1 and self._function is not None:
            self._most_rows = -(-piece.rows // 2)
        elif device.is_accelerator and context.may_fall_back:
            self._device, self._function, self._most_rows = CPU, None, 2**31
            context.note_fallback(problem)
        else:
            advice = "Use device='auto' to allow the CPU" if device.is_accelerator else "Add memory"
            raise OutOfMemoryError(f"{problem}, even for one row. {advice}, or use a smaller model.")
        metrics.count("retries")

    def _apply(self, batch: Batch) -> Iterator[Batch]:
        stage = self._stage
        if self._function is None:
            tables = {name: self._context.open_table(ref, self._device) for name, ref in stage.tables.items()}
            self._function = load_function(stage, self._device, tables)
        shown = None if stage.library == "arrow" else _complete_rows(batch.select(stage.inputs))
        rows = batch.rows if shown is None else len(shown)
        results = self._call(self._function, batch, shown) if rows else iter(())

        if stage.shape == "flat":
            for result in results:
                outputs = self._outputs(result)
                if outputs.rows:
                    yield outputs.select(self._keeps)
            return
        result = next(results, _EXHAUSTED)
        if stage.shape == "map":
            outputs = self._no_outputs() if result is _EXHAUSTED else self._outputs(result, rows)
            parents, sources = None, shown
        else:
            sources = np.empty(0, np.int64) if result is _EXHAUSTED else to_host(result[0])
            outputs = self._no_outputs() if result is _EXHAUSTED else self._outputs(result[1:], len(sources))
            parents, sources = _with_hidden_rows(sources, shown, batch.rows)
        total = batch.rows if parents is None else len(parents)
        columns = {
            name: _spread(outputs.columns[name], sources, total)
            if name in stage.outputs
            else _repeat(self._passed_on(name, batch.columns[name]), parents)
            for name in self._keeps
        }
        if total:
            yield Batch(columns, total)

    def _call(self, function: Function, batch: Batch, shown: np.ndarray | None) -> Iterator[Any]:
        """The function's result, or a generator's results."""
        stage, context = self._stage, self._context
        if context.faults.applies_to(self._device):
            needed = batch.select(stage.inputs).nbytes
            context.faults.allocate(self._device, needed + context.cache.device.used)
        with function.running():
            arguments = [self._argument(name, batch.columns[name], shown) for name in stage.inputs]
        result = self._compute(function, lambda: function.target(*arguments, **function.constants))
        probe = object()
        owns_memory = type(result) is np.ndarray and result.base is None
        self._result_is_unshared = owns_memory and sys.getrefcount(result) == sys.getrefcount(probe)
        if stage.shape != "flat" or not inspect.isgenerator(result):
            yield result
            return
        while (item := self._compute(function, lambda: next(result, _EXHAUSTED))) is not _EXHAUSTED:
            context.check_cancelled()
            yield item

    def _compute(self, function: Function, step: Callable[[], Any]) -> Any:
        with metrics.timed("computeMillis"), blaming(self._stage.name), function.running():
            result = step()
            # A GPU reports a kernel's failure at the next wait, which should be this function's.
            self._device.synchronize()
            return result

    def _argument(self, name: str, column: Column, shown: np.ndarray | None) -> Any:
        stage, device = self._stage, self._device
        if stage.library == "arrow":
            return column.arrow() if stage.trusted else pa.concat_arrays([column.arrow()])
        if shown is not None:
            column = column.take(shown)
        if not is_dense(column.type):
            return column.arrow().to_pylist()
        if name in stage.literals:
            column = column.slice(0, 1)
        try:
            values = column.dense(device, self._widths.get(name))
        except IrregularVectorError as irregular:
            row = self._rows_done + int(irregular.row if shown is None else shown[irregular.row])
            raise irregular.explain(name, f"row {row:,} of subtask {self._context.subtask}") from None
        self._widths[name] = values.shape[-1]
        return in_library(values if stage.trusted else self._own(name, column, values), stage.library, device)

    def _own(self, name: str, column: Column, values: Array) -> Array:
        """Values that the function may change or keep: a copy, unless nothing will read them again."""
        stage = self._stage
        read_again = stage.inputs.count(name) > 1 or (name in self._keeps and name not in stage.outputs)
        # On a GPU the copy is cheap, and running out of memory must find the input unchanged.
        if not (read_again or self._context.device.is_accelerator):
            given = column.give_away(values)
            if given is not None:
                self._gave_input_away = True
                return given
        return values.clone() if is_tensor(values) else values.copy()

    def _outputs(self, result: Any, rows: int | None = None) -> Batch:
        stage = self._stage
        columns = {
            name: to_column(value, stage.outputs[name], name)
            for name, value in _by_output(result, stage).items()
        }
        for name, column in columns.items():
            if isinstance(column, DenseColumn):
                column.unshared = self._result_is_unshared
            rows = len(column) if rows is None else rows
            if len(column) != rows:
                advice = (
                    "Give every output the same number of rows."
                    if stage.shape == "flat"
                    else "Return one result for each row, or use flat_map_batches to change the row count."
                )
                raise DataError(
                    f"{stage.name} returned {len(column)} rows for column {name!r} where {rows} were "
                    f"expected.\n{advice}"
                )
        return Batch(columns, rows or 0)

    def _passed_on(self, name: str, column: Column) -> Column:
        """A built-in's result may view its input, which a later stage must then not be given."""
        is_exposed = self._stage.trusted and name in self._stage.inputs
        return column.slice(0, len(column)) if is_exposed else column

    def _no_outputs(self) -> Batch:
        outputs = self._stage.outputs.items()
        return Batch({name: ArrowColumn(type_, pa.nulls(0, type_.arrow)) for name, type_ in outputs}, 0)


def _by_output(result: Any, stage: Stage) -> Mapping[str, Any]:
    names = list(stage.outputs)
    if isinstance(result, (pa.RecordBatch, pa.Table)):
        result = dict(zip(result.schema.names, result.columns, strict=True))
    if isinstance(result, Mapping):
        if set(result) == set(names):
            return {name: result[name] for name in names}
        found = f"the columns {list(result)}"
    elif isinstance(result, tuple) or (isinstance(result, list) and len(names) > 1):
        if len(result) == len(names):
            return dict(zip(names, result, strict=True))
        found = f"{len(result)} results"
    elif len(names) == 1 and result is not None:
        return {names[0]: result}
    else:
        found = "None" if result is None else "one result"
    raise DataError(
        f"{stage.name} returned {found}, but its outputs are {names}. Return one array for each "
        "output, in a tuple or a dict."
    )


def _complete_rows(batch: Batch) -> np.ndarray | None:
    """The positions of the rows without a NULL; None where that is all of them."""
    masks = [mask for column in batch.columns.values() if (mask := column.valid()) is not None]
    return np.flatnonzero(np.logical_and.reduce(masks)) if masks else None


def _with_hidden_rows(
    parents: np.ndarray, shown: np.ndarray | None, rows: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Give each row that the function did not see one output row, in its place.

    Returns every output row's parent, and the positions of the function's own results among them.
    """
    if shown is None:
        return parents, None
    merged = np.concatenate([shown[parents], np.setdiff1d(np.arange(rows), shown)])
    order = np.argsort(merged, kind="stable")
    return merged[order], np.flatnonzero(order < len(parents))


def _spread(column: Column, positions: np.ndarray | None, rows: int) -> Column:
    """The column's values at `positions`, with NULLs between them."""
    if positions is None:
        return column
    indices = np.full(rows, -1)
    indices[positions] = np.arange(len(positions))
    return ArrowColumn(column.type, column.arrow().take(pa.array(indices, mask=indices < 0)))


def _repeat(column: Column, parents: np.ndarray | None) -> Column:
    return column if parents is None else column.take(parents)
