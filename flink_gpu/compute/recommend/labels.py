"""A label column of two values, as 0 and 1."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu import checks
from flink_gpu.compute.recommend import columns
from flink_gpu.compute.recommend.specs import NUMBERS, column_kind
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import DataError, UsageError

Value = str | int | float


@dataclass(frozen=True)
class Label:
    """`negative` is None until `fitted` has seen the column. Until then, every other value is negative."""

    column: str
    positive: Value
    negative: Value | None = None

    def __post_init__(self) -> None:
        checks.check_text(self.column, "label")
        kinds = (str,) if isinstance(self.positive, str) else (int, float)
        if not isinstance(self.positive, kinds) or not isinstance(self.negative, (*kinds, type(None))):
            raise UsageError(f"positive must be a string, a number or a boolean, not {self.positive!r}.")

    @staticmethod
    def create(schema: pa.Schema, column: str, positive: Any = None) -> Label:
        kind = column_kind(schema, checks.check_text(column, "label"), ("strings", *NUMBERS), "the label")
        if positive is None and kind == "strings":
            raise UsageError(f"The label {column!r} holds strings. Pass the one that means yes as positive=.")
        if positive is None:
            return Label(column, 1, 0)
        label = Label(column, positive.item() if isinstance(positive, np.generic) else positive)
        label.check_column(schema)
        return label

    def check_column(self, schema: pa.Schema) -> None:
        kinds = ("strings",) if isinstance(self.positive, str) else NUMBERS
        column_kind(schema, self.column, kinds, f"a label whose positive value is {self.positive!r}")

    def fitted(self, batches: Iterable[pa.RecordBatch], group: Group, *, needs_both: bool = True) -> Label:
        """Find the other value in every rank's rows."""
        seen: set[Any] = set()
        for batch in batches:
            seen.update(pc.unique(self._values(batch))[:4].to_pylist())
            if len(seen) > 3:
                break
        found = sorted(set().union(*group.all_gather_objects(seen)))
        others = [value for value in found if value != self._comparable(self.positive)]
        if self.negative is not None and others not in ([], [self.negative]):
            raise DataError(
                f"The label {self.column!r} holds {_shown(found)}, but must be 0 or 1.\n"
                "For two other values, pass positive=. To predict a number, pass regression=True."
            )
        if len(others) > 1 and len(others) == len(found):
            raise DataError(
                f"The label {self.column!r} holds {_shown(found)}, but not positive={self.positive!r}.\n"
                "Pass the value exactly as the table has it."
            )
        if len(others) > 1:
            raise DataError(
                f"The label {self.column!r} has a third value: it holds {_shown(found)}.\n"
                "Filter the rows, or map the values to two."
            )
        if needs_both and len(found) < 2:
            raise DataError(
                f"The label {self.column!r} is {_shown(found)} in every row, so there is nothing to learn.\n"
                "Train on both positive and negative rows."
            )
        return Label(self.column, self.positive, others[0] if others else self.negative)

    def __call__(self, batch: pa.RecordBatch) -> np.ndarray:
        values = self._values(batch)
        is_positive = self._equal(values, self.positive)
        is_known = is_positive | (self.negative is None or self._equal(values, self.negative))
        if not is_known.all():
            stray = values[int(is_known.argmin())].as_py()
            raise DataError(
                f"The label {self.column!r} has a third value, {_shown([stray])}, "
                f"beside {_shown([self.positive, self.negative])}.\n"
                "Map it to one of them. If this table spells both otherwise, pass evaluate its own positive=."
            )
        return is_positive.astype(np.float32)

    def _values(self, batch: pa.RecordBatch) -> pa.Array:
        array = batch.column(self.column)
        if isinstance(self.positive, str):
            values = columns.plain(array)
        else:
            # Through float32, so that a FLOAT column's 0.1 equals Python's.
            through = pa.float32() if isinstance(self.positive, float) else pa.float64()
            values = array.cast(through, safe=False).cast(pa.float64())
        if pc.any(values.is_null(nan_is_null=True)).as_py():
            raise DataError(f"The label {self.column!r} is NULL or NaN in some rows. Filter them out first.")
        return values

    def _equal(self, values: pa.Array, value: Value) -> np.ndarray:
        return pc.equal(values, self._comparable(value)).to_numpy(zero_copy_only=False)

    def _comparable(self, value: Value) -> str | float:
        if isinstance(value, str):
            return value
        return float(np.float32(value) if isinstance(self.positive, float) else value)


def _shown(values: list[Any]) -> str:
    texts = [f"{value:g}" if isinstance(value, float) else repr(value) for value in values]
    return ", ".join(texts[:4]) + (", ..." if len(texts) > 4 else "")


def labels_in(schema: pa.Schema, text: Any) -> list[Any]:
    """SQL and the command give several labels as one text."""
    return (
        [name.strip() for name in text.split(",")]
        if isinstance(text, str) and text not in schema.names
        else [text]
    )


def positives_of(schema: pa.Schema, labels: Sequence[str], text: Any) -> Any:
    """They also give every value as text. One that a column cannot hold is refused later."""

    def value_of(column: str) -> Any:
        if isinstance(text, str) and column in schema.names:
            type_ = schema.field(column).type
            with suppress(pa.ArrowException):
                return pa.scalar(text).cast(pa.float64() if pa.types.is_decimal(type_) else type_).as_py()
        return text

    return text if text is None or not labels else {column: value_of(column) for column in labels}
