"""Finding the rows of a batch that a function fails on, by calling it on halves."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from flink_gpu.errors import DataError, FunctionError
from flink_gpu.runtime.batches import ColumnBatch
from flink_gpu.runtime.error_text import first_line

Attempt = Callable[[np.ndarray], ColumnBatch]
"""Gives the outputs for the rows at these positions."""

ROW_ERRORS = (FunctionError, DataError)

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


class RowCountError(DataError):
    """No single row is to blame: a function that always returns one result would pass on each."""


def salvage(
    attempt: Attempt, rows: np.ndarray, error: str
) -> tuple[list[ColumnBatch], np.ndarray, dict[int, str]]:
    """For `rows` that failed with `error`: the good ones' outputs and positions, and each bad one's error."""
    outcomes = list(_sift(attempt, rows)) if len(rows) > 1 else [(rows, error)]
    errors = {int(run[0]): outcome for run, outcome in outcomes if isinstance(outcome, str)}
    outputs = [outcome for _, outcome in outcomes if isinstance(outcome, ColumnBatch)]
    return outputs, np.setdiff1d(rows, list(errors)), errors


def _sift(attempt: Attempt, rows: np.ndarray) -> Iterator[tuple[np.ndarray, ColumnBatch | str]]:
    """For `rows` that failed together: in order, runs with their outputs, and bad rows with their errors."""
    for half in np.array_split(rows, 2):
        outcome = outcome_of(attempt, half)
        if isinstance(outcome, str) and len(half) > 1:
            yield from _sift(attempt, half)
        else:
            yield half, outcome


def outcome_of(attempt: Attempt, rows: np.ndarray) -> ColumnBatch | str:
    try:
        return attempt(rows)
    except RowCountError:
        raise
    except ROW_ERRORS as failure:
        return first_line(failure)


def first_bad_row(attempt: Attempt, rows: np.ndarray) -> int | None:
    """Among `rows`, which failed together, the first that fails by itself too."""
    if len(rows) == 1:
        return int(rows[0])
    return next((int(run[0]) for run, outcome in _sift(attempt, rows) if isinstance(outcome, str)), None)


def describe(batch: ColumnBatch, row: int, inputs: Sequence[str]) -> str:
    values = {name: batch.columns[name].slice(row, row + 1).arrow()[0].as_py() for name in inputs}
    return ", ".join(f"{name} = {_brief.repr(value)}" for name, value in values.items())


def add_line(failure: BaseException, line: str) -> None:
    """Put `line` under the error's first, ahead of any traceback."""
    cause, _, rest = str(failure).partition("\n")
    failure.args = (f"{cause}\n{line}\n{rest}".rstrip(),)
