"""A session's plan: a source, a list of stages and a sink, as JSON with numbered blobs.

The JVM writes plans too, in `sql/calls/`. docs/architecture.md lists the kinds of source and sink.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from flink_gpu.runtime.batches import ArrowColumn, ColumnBatch
from flink_gpu.runtime.blobs import Blob
from flink_gpu.runtime.types import Schema, parse_type, schema_from_json, schema_to_json

Shape = Literal["map", "flat", "expand", "groups"]
LIBRARIES = ("array", "torch", "pandas", "arrow")
POSITION = "$position"
"""The column that counts the rows of each group from 1, for a `groups` stage."""
SCAN_POSITION = "$next"
"""The column that tells a filtered scan's reader where to resume after each row."""
WRITTEN = "written.json"
"""The file in which a job leaves its client the blocks that it wrote."""
RECEIPT: Schema = {"receipt": parse_type("STRING")}
# Only the JVM sets the first two, and the uid belongs to the whole plan.
_NOT_SENT = ("labels", "is_pyflinks", "uid")


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A function applied to each batch.

    A `map` gives one result for each row, and keeps the other columns. A `flat` gives any number of
    rows, of its outputs only. An `expand` returns `(parents, *outputs)`, where `parents` are the
    ascending positions of the input rows whose other columns each output row repeats. A `groups`
    is called for each group, and gives any number of rows, of the group's `keys` and its outputs.
    """

    name: str
    inputs: Sequence[str]
    outputs: Schema
    shape: Shape = "map"
    library: str = "array"
    function: Callable[..., Any] | str | None = None
    """A module's own function or class, or as it travels `package.module:name`. Any other is `pickled`."""
    pickled: Blob | None = None
    """`blobs.pack` of `(function or None, constants)`."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """More constants, as JSON values."""
    blobs: Mapping[str, Blob] = field(default_factory=dict)
    """More constants, as bytes."""
    tables: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """More constants: persisted tables by reference, which arrive as `StoredRows`. See `Follower`."""
    trusted: bool = False
    """A built-in that neither writes to nor keeps its inputs, and so needs no copies."""
    keep: bool = False
    """Whether the user's instance serves later jobs too, as a built-in's does."""
    literals: Sequence[str] = ()
    """Numeric inputs that hold one value for all rows, and arrive as arrays of length one."""
    exact: Sequence[str] = ()
    """Inputs of a built-in that arrive as Arrow arrays, whatever its library."""
    shrinks: int = 1
    """How many times smaller the outputs are than the inputs. Batches from blocks grow by as much."""

    batch_size: int | None = None
    """Exactly how many rows the function gets, except at an end or a flush."""
    on_error: str = "raise"
    """With "null", a row that a `map` fails on gets NULL outputs."""
    error_column: str | None = None
    """The label of the output that holds such a row's error."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """What the user calls each output, where its column has another name."""
    keys: Sequence[str] = ()
    is_pyflinks: bool = False
    """Whether it runs PyFlink's UDFs, which each session builds, closes and reads metrics from."""
    uid: str | None = None
    """Flink's uid for the operator that runs it."""

    @cached_property
    def returned(self) -> Schema:
        """The outputs that the function itself gives."""
        return {name: type_ for name, type_ in self.outputs.items() if self.label(name) != self.error_column}

    @property
    def is_on_host(self) -> bool:
        """Whether the function takes its inputs in the host's memory on any device."""
        return self.library in ("arrow", "pandas")

    def label(self, output: str) -> str:
        return self.labels.get(output, output)

    def result_schema(self, schema: Schema) -> Schema:
        if self.shape in ("flat", "groups"):
            return {name: schema[name] for name in self.keys} | self.outputs
        return schema | self.outputs

    def to_json(self, blobs: list[Blob]) -> dict[str, Any]:
        named = self.function
        return {name: getattr(self, name) for name in self.__dataclass_fields__ if name not in _NOT_SENT} | {
            "outputs": schema_to_json(self.outputs),
            "function": f"{named.__module__}:{named.__name__}" if callable(named) else named,
            "pickled": None if self.pickled is None else add_blob(blobs, self.pickled),
            "blobs": {name: add_blob(blobs, blob) for name, blob in self.blobs.items()},
        }

    @staticmethod
    def from_json(spec: Mapping[str, Any], blobs: Sequence[Blob]) -> Stage:
        resolved = {
            "outputs": schema_from_json(spec["outputs"]),
            "pickled": None if spec.get("pickled") is None else blobs[spec["pickled"]],
            "blobs": {name: blobs[index] for name, index in spec.get("blobs", {}).items()},
        }
        return Stage(**{**spec, **resolved})


def add_blob(blobs: list[Blob], blob: Blob) -> int:
    blobs.append(blob)
    return len(blobs) - 1


def needed_columns(stages: Sequence[Stage], wanted: Sequence[str]) -> list[list[str]]:
    """The columns needed before each stage, and last `wanted`, which are needed after them all."""
    needed = [list(wanted)]
    for stage in reversed(stages):
        kept = [] if stage.shape == "flat" else [name for name in needed[0] if name not in stage.outputs]
        grouping = [*stage.keys, POSITION] if stage.shape == "groups" else []
        needed.insert(0, list(dict.fromkeys([*stage.inputs, *kept, *grouping])))
    return needed


def json_rows(column: str, values: Sequence[Mapping[str, Any]]) -> ColumnBatch:
    """A batch of receipts or tickets. `pa.array` would import pandas into an otherwise light worker."""
    texts = [json.dumps(value).encode() for value in values]
    offsets = np.cumsum([0, *map(len, texts)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(texts))]
    array = pa.Array.from_buffers(pa.string(), len(texts), buffers)
    return ColumnBatch({column: ArrowColumn(parse_type("STRING"), array)}, len(texts))


def ring(schema: Schema) -> dict[str, Any]:
    """A source or sink that is the shared-memory ring."""
    return {"kind": "ring", "columns": schema_to_json(schema)}
