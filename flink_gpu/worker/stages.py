"""Applying a stage to batches: NULLs, the checks on values, and what to do when the device will not do."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from flink_gpu.errors import FlinkGpuError, OutOfMemoryError
from flink_gpu.runtime import counters, memory
from flink_gpu.runtime.batches import (
    ArrowColumn,
    Column,
    ColumnBatch,
    DenseColumn,
    IrregularVectorError,
    UploadedColumn,
)
from flink_gpu.runtime.casting import to_column
from flink_gpu.runtime.devices import CPU, to_host
from flink_gpu.runtime.error_text import first_line
from flink_gpu.runtime.types import parse_type
from flink_gpu.storage.table_rows import StoredRows, is_dense
from flink_gpu.worker import bad_rows, groups, inference
from flink_gpu.worker.bad_rows import ROW_ERRORS, RowCountError
from flink_gpu.worker.cutting import Cutter, ExactBatches
from flink_gpu.worker.functions import blame, blaming, load_function
from flink_gpu.worker.instances import Function
from flink_gpu.worker.plan import Stage
from flink_gpu.worker.results import by_output, is_kept, owner_of
from flink_gpu.worker.session import Session, logger
from flink_gpu.worker.stage_inputs import Inputs, IrregularInputError

_EXHAUSTED: Any = object()
_UNLIMITED = 2**31
_MOST_LOGGED_BATCHES = 10
# The first result of an `expand` stage. No column has this name.
_PARENTS = ""


class StageRunner:
    """One stage of one session. `keeps` are the columns that later stages or the sink need."""

    def __init__(self, stage: Stage, keeps: list[str], context: Session) -> None:
        self.stage, self._keeps, self._context = stage, keeps, context
        self._device = context.device
        self._function: Function | None = None
        parents = {_PARENTS: parse_type("BIGINT")} if stage.shape == "expand" else {}
        self._result_types = parents | stage.returned
        self._inputs, self._cutter = Inputs(stage, keeps, context), _cutter_for(stage)
        self._in_users_hands = self._has_worked = False
        self._bad_batches = 0
        self._most_rows = _UNLIMITED
        context.resources.callback(self._unload)
        # A stream's first row may be long in coming, and its tables must not be collected meanwhile.
        self._tables = {name: context.follow(table) for name, table in stage.tables.items()}
        if not stage.trusted:
            context.resources.enter_context(inference.hooks)

    @property
    def device_inputs(self) -> Sequence[str]:
        """The inputs that the function takes on an accelerator, if they are numbers or vectors."""
        stage = self.stage
        if stage.is_on_host or not self._device.is_accelerator:
            return ()
        return [name for name in stage.inputs if name not in (*stage.literals, *stage.exact)]

    def uploaded(self, batch: ColumnBatch) -> ColumnBatch:
        """The batch with its inputs on the device. What needs more than a copy is left to `run`."""
        device, columns = self._context.device, dict(batch.columns)
        will_be_cut = batch.rows > self._most_rows or self.stage.batch_size or self.stage.shape == "groups"
        if will_be_cut or batch.complete_rows(self.device_inputs) is not None:
            return batch
        for name in dict.fromkeys(self.device_inputs):
            column = columns[name]
            if is_dense(column.type) and column.on_device() is None:
                try:
                    columns[name] = UploadedColumn(column.type, column, device, column.dense(device))
                except Exception as failure:
                    if not (isinstance(failure, IrregularVectorError) or memory.is_out_of_memory(failure)):
                        raise
        return ColumnBatch(columns, batch.rows)

    def run(self, batch: ColumnBatch) -> Iterator[ColumnBatch]:
        """The results that are due with this batch."""
        for piece in self._cutter.add(batch):
            yield from self._run(piece)

    def release(self, *, is_end: bool) -> Iterator[ColumnBatch]:
        """The results of the rows that were waiting for more."""
        for piece in self._cutter.release(is_end):
            yield from self._run(piece)

    def _run(self, batch: ColumnBatch) -> Iterator[ColumnBatch]:
        """Out of memory, it evicts, then halves, then moves to the CPU."""
        pending = [batch]
        while pending:
            piece = pending.pop()
            if piece.rows > self._most_rows and self.stage.shape != "groups":
                pending += reversed(list(piece.pieces(self._most_rows)))
                continue
            produced = self._inputs.gave_away = self._in_users_hands = False
            try:
                for result in self._apply(piece):
                    produced = True
                    yield result
                if not self._inputs.rows_done:
                    self._context.leftovers.inspect()
                self._inputs.rows_done += piece.rows
                continue
            except Exception as failure:
                is_out_of_memory = memory.is_out_of_memory(failure)
                if not is_out_of_memory and (produced or not self._may_run_on_cpu_only(failure)):
                    self._name_row(failure, piece)
                    raise
                cause = first_line(failure)
            # Outside the handler, the traceback no longer holds the failed attempt's arrays.
            if is_out_of_memory:
                self._recover(piece, cause, produced)
            else:
                self._fall_back(f"{cause.rstrip('.')}, when it ran on {self._device}", piece)
            pending.append(piece)

    def _may_run_on_cpu_only(self, failure: Exception) -> bool:
        """Whether to try on the CPU a function that failed, as NumPy's and scikit-learn's do on a GPU."""
        if self.stage.trusted or self._device.kind != "cuda" or not self._in_users_hands:
            return False
        if not isinstance(failure, ROW_ERRORS) or not self._device_works():
            return False
        if not self._context.may_fall_back and self.stage.library == "array":
            _add_advice(
                failure, "On a GPU it gets CuPy arrays. If it needs NumPy's, use device='auto' or 'cpu'."
            )
        return self._context.may_fall_back

    def _device_works(self) -> bool:
        try:
            self._device.synchronize()
        except RuntimeError:  # A kernel failed, and took the context with it.
            return False
        return True

    def _name_row(self, failure: Exception, batch: ColumnBatch) -> None:
        """Say under the error's first line which row the user's function fails on."""
        stage, function = self.stage, self._function
        is_of_a_row = isinstance(failure, ROW_ERRORS) and not isinstance(
            failure, (RowCountError, IrregularInputError)
        )
        is_users_map = stage.shape == "map" and not stage.trusted
        if function is None or not (is_of_a_row and is_users_map and self._device_works()):
            return
        shown = self._shown(batch)
        with suppress(Exception):  # The first error is the one to report.
            rows = np.arange(batch.rows) if shown is None else shown
            row = bad_rows.first_bad_row(partial(self._mapped, function, batch), rows)
            if row is not None:
                bad_rows.add_line(failure, f"The first row that it fails on is {self._describe(batch, row)}.")

    def _recover(self, piece: ColumnBatch, cause: str, produced: bool) -> None:
        context, device = self._context, self._device
        problem = f"{self.stage.name} ran out of memory on {device} ({cause})"
        if produced:
            raise OutOfMemoryError(f"{problem} after it had produced rows. Lower gpu.batch.size.")
        if self._inputs.gave_away:
            raise OutOfMemoryError(f"{problem}. Lower gpu.batch.size, or add memory.")
        can_halve = piece.rows > 1 and self._function is not None and self.stage.shape != "groups"
        # A run of blocks is only that large because it was cached, which is no reason to evict.
        is_oversized = can_halve and piece.rows > self._usual_rows(piece)
        if not is_oversized and context.account.give_way(device):
            pass
        elif can_halve:
            self._most_rows = -(-piece.rows // 2)
        elif device.is_accelerator and context.may_fall_back:
            self._fall_back(problem, piece)
        else:
            advice = "Use device='auto' to allow the CPU" if device.is_accelerator else "Add memory"
            raise OutOfMemoryError(f"{problem}, even for one row. {advice}, or use a smaller model.")
        counters.count("retries")

    def _usual_rows(self, piece: ColumnBatch) -> int:
        """The most rows like these that a batch from the host would have."""
        return self._context.rows_per_batch(2 * piece.rows, piece.select(self.stage.inputs).nbytes)

    def _fall_back(self, reason: str, piece: ColumnBatch) -> None:
        self._unload()
        self._device, self._most_rows = CPU, self._usual_rows(piece)
        self._context.note_fallback(reason)

    def _load(self) -> Function:
        stage, context = self.stage, self._context
        tables = self._rows_of_tables()
        self._in_users_hands = True
        function = load_function(stage, self._device, tables, context.task["job"])
        self._in_users_hands = False
        context.leftovers.inspect()
        if stage.is_pyflinks:
            udfs: Any = function.target
            context.own_metrics.append(udfs.metrics)
            context.resources.callback(blaming(f"Closing {stage.name}")(udfs.close))
        return function

    def _rows_of_tables(self) -> dict[str, StoredRows]:
        cache, tables = self._context.cache, self._tables.items()
        return {name: StoredRows(table.manifest, cache, self._device) for name, table in tables}

    def _unload(self) -> None:
        if self._function is not None:
            self._function.release()
            self._function = None

    def _apply(self, batch: ColumnBatch) -> Iterator[ColumnBatch]:
        stage = self.stage
        if self._function is None:
            self._function = self._load()
        if any([table.refresh() for table in self._tables.values()]):  # noqa: C419
            self._function.constants = {**self._function.constants, **self._rows_of_tables()}
        function, shown = self._function, self._shown(batch)
        rows = batch.rows if shown is None else len(shown)
        if stage.shape in ("flat", "groups"):
            results = self._results if stage.shape == "flat" else self._group_results
            for outputs in results(function, batch, shown) if rows else ():
                if outputs.rows:
                    yield outputs.select(self._keeps)
            return
        parents, sources, errors = None, shown, dict[int, str]()
        if stage.shape == "expand":
            outputs = next(self._results(function, batch, shown)) if rows else self._no_outputs()
            sources = outputs.columns[_PARENTS].dense(CPU) if rows else np.empty(0, np.int64)
            parents, sources = _with_hidden_rows(sources, shown, batch.rows)
        elif rows and stage.on_error == "null":
            outputs, sources, errors = self._mapped_without_bad_rows(function, batch, shown)
        else:
            outputs = self._mapped(function, batch, shown) if rows else self._no_outputs()
        total = batch.rows if parents is None else len(parents)
        columns = {}
        for name in self._keeps:
            if name in stage.returned:
                columns[name] = _spread(outputs.columns[name], sources, total)
            elif name in stage.outputs:
                texts = ArrowColumn(stage.outputs[name], pa.array(errors.values(), pa.string()))
                columns[name] = _spread(texts, np.fromiter(errors, np.int64), total)
            else:
                columns[name] = _repeat(self._passed_on(name, batch.columns[name]), parents)
        if total:
            yield ColumnBatch(columns, total)

    def _shown(self, batch: ColumnBatch) -> np.ndarray | None:
        """The positions of the rows that the function sees; None where that is all of them."""
        return None if self.stage.library == "arrow" else batch.complete_rows(self.stage.inputs)

    def _mapped(self, function: Function, batch: ColumnBatch, shown: np.ndarray | None) -> ColumnBatch:
        self._context.check_cancelled()
        outputs = next(self._results(function, batch, shown))
        self._check_rows(outputs, batch.rows if shown is None else len(shown))
        self._has_worked = True
        return outputs

    def _mapped_without_bad_rows(
        self, function: Function, batch: ColumnBatch, shown: np.ndarray | None
    ) -> tuple[ColumnBatch, np.ndarray | None, dict[int, str]]:
        """The outputs of the good rows, their positions, and the error at each other position."""
        rows = np.arange(batch.rows) if shown is None else shown
        attempt = partial(self._mapped, function, batch)
        self._inputs.expect_usual_lengths(batch, rows)
        try:
            return attempt(shown), shown, {}
        except ROW_ERRORS as failure:
            if isinstance(failure, RowCountError) or not self._device_works():
                raise
            # Until it has worked on a GPU, it may be a function that only runs on the CPU.
            if not self._has_worked and self._may_run_on_cpu_only(failure):
                samples = np.unique(rows[[0, len(rows) // 2, -1]])[:, None]
                if all(isinstance(bad_rows.outcome_of(attempt, row), str) for row in samples):
                    raise
            error = first_line(failure)
        outputs, positions, errors = bad_rows.salvage(attempt, rows, error)
        counters.count("badRows", len(errors))
        self._bad_batches += bool(errors)
        if errors and self._bad_batches <= _MOST_LOGGED_BATCHES:
            row, error = next(iter(errors.items()))
            logger.warning("flink-gpu: NULL outputs for %s. %s", self._describe(batch, row), error)
        return ColumnBatch.joined(outputs) if outputs else self._no_outputs(), positions, errors

    def _describe(self, batch: ColumnBatch, row: int) -> str:
        return f"{self._inputs.place_of(row)}: {bad_rows.describe(batch, row, self.stage.inputs)}"

    def _arguments(self, batch: ColumnBatch, shown: np.ndarray | None) -> tuple[list[Any], list[int]]:
        """The function's arguments, and the ids of the arrays that own their memory."""
        stage, context = self.stage, self._context
        if context.faults.applies_to(self._device):
            needed = batch.select(stage.inputs).nbytes
            context.faults.allocate(self._device, needed + context.cache.device.used)
        arguments = self._inputs.of(batch, shown, self._device)
        if not stage.trusted:
            # Complete inputs are safe on whatever stream the function's libraries use.
            self._device.synchronize()
        self._in_users_hands = True
        return arguments, [id(owner_of(argument)) for argument in arguments]

    def _results(
        self, function: Function, batch: ColumnBatch, shown: np.ndarray | None
    ) -> Iterator[ColumnBatch]:
        """The outputs of the function's result, or of each of a generator's."""
        arguments, given = self._arguments(batch, shown)
        first = self._take_turn(function, lambda: function.target(*arguments, **function.constants), given)
        if isinstance(first, ColumnBatch):
            yield first
            return
        while (
            outputs := self._take_turn(function, lambda: next(first, _EXHAUSTED), given)
        ) is not _EXHAUSTED:
            self._context.check_cancelled()
            yield outputs

    def _group_results(
        self, function: Function, batch: ColumnBatch, shown: np.ndarray | None
    ) -> Iterator[ColumnBatch]:
        arguments, given = self._arguments(batch, shown)

        def call(parts: list[Any]) -> ColumnBatch:
            self._context.check_cancelled()
            return self._take_turn(function, partial(function.target, *parts, **function.constants), given)

        yield groups.call_on_each(call, arguments, batch, shown, self.stage.keys)

    def _take_turn(self, function: Function, step: Callable[[], Any], given: Collection[int]) -> Any:
        """Compute a result, and make it safe before anyone else calls the function.

        Returns its outputs, or else the generator or `_EXHAUSTED` that `step` gave.
        """
        stage, turns = self.stage, function.turns
        has_turn = turns is not None and turns.wait(self._context.check_cancelled)
        try:
            result = self._compute(function, step)
            if result is _EXHAUSTED or (stage.shape == "flat" and inspect.isgenerator(result)):
                return result
            values = list(result) if stage.shape == "expand" else by_output(result, stage)
            del result  # It would count as the function's hold on the values.
            kept = [is_kept(values, position, given) for position in range(len(values))]
            if turns is not None:
                turns.note(any(kept))
            # On a GPU, the function is called again while this result is still on its way.
            is_exposed = turns is not None and (turns.are_needed or self._context.device.is_accelerator)
            columns = {
                name: self._column(name, value, is_exposed, is_held or id(owner_of(value)) in given)
                for name, value, is_held in zip(self._result_types, values, kept, strict=True)
            }
        finally:
            if turns is not None and has_turn:
                turns.end()
        outputs = ColumnBatch(columns, len(next(iter(columns.values()))))
        if len(columns) > 1 and stage.shape != "map":
            self._check_rows(outputs, outputs.rows)
        return outputs

    def _compute(self, function: Function, step: Callable[[], Any]) -> Any:
        started = time.perf_counter()
        try:
            result = step() if function.inference is None else function.inference.run(step)
            # A GPU reports a kernel's failure at the next wait, which should be this function's.
            self._device.synchronize()
        except BaseException as failure:
            blame(self.stage.name, failure)
            raise
        counters.count("computeMillis", 1e3 * (time.perf_counter() - started))
        return result

    def _column(self, name: str, value: Any, is_exposed: bool, is_held: bool) -> Column:
        """An output. Where it `is_exposed` to the function's next call, it is in memory of its own."""
        column = to_column(value, self._result_types[name], self.stage.label(name))
        is_new = type(value) is np.ndarray and value.base is None and not is_held
        if is_exposed and not is_new:
            column, is_new = column.copy(), True
        if isinstance(column, DenseColumn) and not self._context.device.is_accelerator:
            column.values = to_host(column.values)  # Each later look at a tensor would cost more.
            column.unshared = is_new
        return column

    def _check_rows(self, outputs: ColumnBatch, rows: int) -> None:
        for name, column in outputs.columns.items():
            if len(column) != rows:
                advice = (
                    "Give every output the same number of rows."
                    if self.stage.shape in ("flat", "groups")
                    else "Return one result for each row, or use flat_map_batches to change the row count."
                )
                raise RowCountError(
                    f"{self.stage.name} returned {len(column)} rows for column {self.stage.label(name)!r} "
                    f"where {rows} were expected.\n{advice}"
                )

    def _passed_on(self, name: str, column: Column) -> Column:
        """A built-in's result may view its input, which a later stage must then not be given."""
        is_exposed = self.stage.trusted and name in self.stage.inputs
        return column.slice(0, len(column)) if is_exposed else column

    def _no_outputs(self) -> ColumnBatch:
        outputs = self.stage.returned.items()
        return ColumnBatch({name: ArrowColumn(type_, pa.nulls(0, type_.arrow)) for name, type_ in outputs}, 0)


def _cutter_for(stage: Stage) -> Cutter:
    if stage.shape == "groups":
        return groups.WholeGroups()
    return Cutter() if stage.batch_size is None else ExactBatches(stage, stage.batch_size)


def _add_advice(failure: FlinkGpuError, advice: str) -> None:
    failure.args = (f"{failure}\n{advice}",)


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
