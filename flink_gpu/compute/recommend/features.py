"""Fitted features: the one transform from Arrow rows to arrays that training and prediction share."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from flink_gpu import checks
from flink_gpu.compute.bundles import pack_values, unpack_values
from flink_gpu.compute.recommend import columns
from flink_gpu.compute.recommend.columns import Values
from flink_gpu.compute.recommend.pairs import Pairs
from flink_gpu.compute.recommend.specs import (
    Bucketed,
    Categorical,
    Cross,
    Dense,
    FeatureSpecs,
    History,
    Sparse,
)
from flink_gpu.compute.recommend.table_specs import EmbeddingTable
from flink_gpu.compute.recommend.targets import Targets
from flink_gpu.errors import UsageError
from flink_gpu.kernels.category_keys import Coded, KeyIndex, hash_to_rows, interleave

NULL_ROW, UNSEEN_ROW, FIRST_VALUE_ROW = 0, 1, 2
# In standard deviations. One wild value must not throw the dense layers off.
CLIP = 10.0
_KINDS: dict[str, type] = {"bucketed": Bucketed, "categorical": Categorical, "cross": Cross}
_SCALARS = {"strings": pa.string(), "integers": pa.int64(), "floats": pa.float64()}


Objective = Targets | Pairs


@dataclasses.dataclass(frozen=True)
class Scaling:
    """A dense feature's mean and standard deviation, for each of its values."""

    means: np.ndarray
    deviations: np.ndarray


class Features:
    """Features with all that was learnt about them: means, quantiles and vocabularies.

    Called with a `pyarrow.RecordBatch`, it returns the arrays that `ctx.batches(transform=...)` delivers:

    - `dense`: float32, [rows, `dense_width`]. Its last columns say how full each history is, from 0 to 1.
    - `ids`: int32, [rows, features of one value], each a row of its feature's table. The
      places of the histories follow.
    - `<name>.ids`, and `<name>.weights` if it has any: the values and offsets of each list.
    - `label`: float32, where there is one, and `row_weight` where the rows have weights.
    """

    is_repeatable = True

    def __init__(
        self,
        specs: FeatureSpecs,
        scalings: Sequence[Scaling],
        known: Mapping[str, pa.Array],
        label: Objective | None = None,
    ) -> None:
        self.specs, self.scalings, self.label = specs, tuple(scalings), label
        self.known = dict(known)
        """By feature: a vocabulary, in the order of its rows, or the bounds between its buckets."""
        self.dense_width = sum(len(scaling.means) for scaling in self.scalings) + len(specs.histories)
        self._poolings = {spec.name: specs.pooling(spec) for spec in specs.sparse}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.specs, self.scalings, self.known, self.label)

    @property
    def columns(self) -> list[str]:
        """The columns that the features read, without the label."""
        return list(self.specs.kinds)

    def with_label(self, label: Objective | None) -> Self:
        other = copy.copy(self)
        vars(other).update(vars(self), label=label, _indexes=self._indexes)
        return other

    @property
    def objective(self) -> Objective:
        assert self.label is not None
        return self.label

    def no_rows(self) -> dict[str, Any]:
        """What a call gives for a batch without rows or a label."""
        return self.with_label(None)(self.filled({}, 0))

    def filled(self, given: Mapping[str, pa.Array], rows: int) -> pa.RecordBatch:
        """A batch of the features' columns, which are NULL where they are not `given`."""
        kinds = self.specs.kinds.items()
        return pa.record_batch(
            {n: given[n] if n in given else pa.nulls(rows, _arrow_type(kind)) for n, kind in kinds}
        )

    def tables(self, dim: int = 16) -> dict[str, EmbeddingTable]:
        """The table that each sparse feature and each place of a history needs, for an `EmbeddingLayer`."""
        tables = {
            spec.name: EmbeddingTable(self._rows(spec), spec.dim or dim, pooling=self._poolings[spec.name])
            for spec in self.specs.sparse
        }
        for history in self.specs.histories:
            tables |= dict.fromkeys(
                history.places, dataclasses.replace(tables[history.of], shares=history.of)
            )
        return tables

    def arranged(self, tables: dict[str, EmbeddingTable]) -> dict[str, EmbeddingTable]:
        """A model's tables, as these features' ids need them."""
        return tables

    def __call__(self, batch: pa.RecordBatch) -> dict[str, Any]:
        result: dict[str, Any] = {"dense": self._dense(batch)}
        singles = []
        for spec, (values, offsets) in zip(self.specs.sparse, self.values(batch).values(), strict=True):
            rows = self._encode(spec, values)
            if offsets is None:
                singles.append(rows)
                continue
            result[f"{spec.name}.ids"] = rows.decoded(), offsets
            if isinstance(spec, Categorical) and spec.weights is not None:
                given, listed = batch.column(spec.weights), batch.column(spec.column)
                weights = columns.weights(given, listed, offsets, spec.weights)
                result[f"{spec.name}.weights"] = weights, offsets
        result["ids"] = self._matrix(singles, batch.num_rows)
        for at, history in enumerate(self.specs.histories, -len(self.specs.histories)):
            values, owners, places = columns.latest(
                batch.column(history.column), history.separator, history.length
            )
            ids = np.zeros((batch.num_rows, history.length), result["ids"].dtype)
            ids[owners, places] = self._encode(self.specs.named(history.of), values).decoded()
            result["ids"] = np.concatenate([result["ids"], ids], axis=1)
            result["dense"][:, at] = np.bincount(owners, minlength=batch.num_rows) / history.length
        return result if self.label is None else result | self.label(batch)

    def values(self, batch: pa.RecordBatch) -> dict[str, Values]:
        """Each sparse feature's values, before its vocabulary. A bucketed feature's are bucket numbers."""
        values: dict[str, Values] = {}
        for spec in self.specs.sparse:
            if isinstance(spec, Categorical):
                values[spec.name] = columns.categories(batch.column(spec.column), spec.separator)
            elif isinstance(spec, Cross):
                values[spec.name] = columns.cross([values[name] for name in spec.features], spec.name)
            else:
                numbers = columns.numbers(batch.column(spec.column))
                buckets = np.searchsorted(self.known[spec.name].to_numpy(), numbers, side="right")
                values[spec.name] = Values(pa.array(buckets, mask=np.isnan(numbers)))
        return values

    def _dense(self, batch: pa.RecordBatch) -> np.ndarray:
        dense = np.empty((self.dense_width, batch.num_rows), np.float32)
        start = 0
        for spec, scaling in zip(self.specs.dense, self.scalings, strict=True):
            values = dense_values(spec, batch, len(scaling.means))
            if spec.transform == "none":
                values = np.where(np.isfinite(values), values, scaling.means)
            else:
                values = values - scaling.means
                values /= scaling.deviations
                values.clip(-CLIP, CLIP, out=values)
                values[np.isnan(values)] = 0
            dense[start : start + len(scaling.means)] = values.T
            start += len(scaling.means)
        return np.ascontiguousarray(dense.T)

    def _matrix(self, singles: Sequence[Coded], rows: int) -> np.ndarray:
        return interleave(singles, rows)

    def _encode(self, spec: Sparse, values: pa.Array) -> Coded:
        if isinstance(spec, Bucketed):
            return Coded(values.fill_null(-1).to_numpy() + 1)
        if spec.hash_buckets is None:
            return columns.by_key(values, self._indexes[spec.name].find, np.int32(NULL_ROW))
        hashed = partial(hash_to_rows, buckets=spec.hash_buckets, first_row=NULL_ROW + 1)
        return columns.by_key(values, hashed, np.int32(NULL_ROW))

    def _rows(self, spec: Sparse) -> int:
        if isinstance(spec, Bucketed):
            return len(self.known[spec.name]) + 2
        if spec.hash_buckets is not None:
            return spec.hash_buckets + 1
        return len(self.known[spec.name]) + FIRST_VALUE_ROW

    @cached_property
    def _indexes(self) -> dict[str, KeyIndex]:
        return {
            name: KeyIndex(columns.keys_of(known, np.uint64(0)), FIRST_VALUE_ROW, UNSEEN_ROW)
            for name, known in self.known.items()
            if not pa.types.is_floating(known.type)
        }

    def to_arrays(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """A description for JSON, and the arrays that go with it."""
        names = {kind: name for name, kind in _KINDS.items()}
        description = {
            "columns": list(map(list, self.specs.kinds.items())),
            "dense": [dataclasses.asdict(spec) for spec in self.specs.dense],
            "sparse": [{"kind": names[type(spec)], **_fields(spec)} for spec in self.specs.sparse],
            "histories": [dataclasses.asdict(spec) for spec in self.specs.histories],
            "label": None if self.label is None else self.label.to_json(),
        }
        arrays = {
            f"dense.{index}": np.stack([scaling.means, scaling.deviations])
            for index, scaling in enumerate(self.scalings)
        }
        for index, spec in enumerate(self.specs.sparse):
            if spec.name in self.known:
                arrays |= pack_values(f"sparse.{index}", self.known[spec.name])
        return description, arrays

    @classmethod
    def from_arrays(cls, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        """The inverse of `to_arrays`. What does not fit together raises whatever Python makes of it."""
        schema = pa.schema([(name, _arrow_type(kind)) for name, kind in description["columns"]])
        sparse = [
            _KINDS[spec["kind"]](
                **{
                    key: value
                    for key, value in spec.items()
                    if key != "kind" and (key, value) != ("pooling", None)
                }
            )
            for spec in description["sparse"]
        ]
        histories = [History(**spec) for spec in description.get("histories", ())]
        specs = FeatureSpecs.checked(
            schema, [Dense(**spec) for spec in description["dense"]], sparse, histories
        )
        scalings = [Scaling(*arrays[f"dense.{index}"]) for index in range(len(specs.dense))]
        known = {
            spec.name: unpack_values(f"sparse.{index}", arrays)
            for index, spec in enumerate(sparse)
            if getattr(spec, "hash_buckets", None) is None
        }
        for spec in sparse:
            if spec.name in known and isinstance(spec, Bucketed) != pa.types.is_floating(
                known[spec.name].type
            ):
                raise UsageError(f"{spec.name!r} is stored as another kind of feature.")
        for scaling in scalings:
            checks.check_count(scaling.means.ndim, "A mean's dimensions", 1, 1)
        saved = description["label"]
        label = None if saved is None else (Pairs if "user" in saved else Targets).from_json(saved)
        return cls(specs, scalings, known, label)


def dense_values(spec: Dense, batch: pa.RecordBatch, width: int | None) -> np.ndarray:
    """The matrix that a dense feature scales."""
    values = columns.vectors(batch.column(spec.column), spec.column, width)
    return np.sign(values) * np.log1p(np.abs(values)) if spec.transform == "log" else values


def _arrow_type(kind: str) -> pa.DataType:
    scalar = _SCALARS[kind.removeprefix("lists of ")]
    return pa.list_(scalar) if kind.startswith("lists") else scalar


def _fields(spec: Any) -> dict[str, Any]:
    """The format has null for a pooling that was left open."""
    return {key: None if value == "" else value for key, value in dataclasses.asdict(spec).items()}
