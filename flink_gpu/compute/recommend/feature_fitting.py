"""Learns means, quantiles and vocabularies from a table that the ranks share out.

The result does not depend on the number of ranks.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flink_gpu.compute.recommend import columns
from flink_gpu.compute.recommend.features import Features, Objective, Scaling, dense_values
from flink_gpu.compute.recommend.specs import Bucketed, Categorical, Cross, Dense, FeatureSpecs
from flink_gpu.compute.recommend.targets import Share
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import DataError
from flink_gpu.kernels.category_keys import mix

_SAMPLE_ROWS = 200_000
_UNMERGED_VALUES = 1 << 17


def fit_features(
    share: Share, group: Group, specs: FeatureSpecs, label: Objective | None, earlier: Features | None = None
) -> Features:
    """The scales, buckets and values of `earlier` features keep their meaning, and new values follow them."""
    if share.total_rows == 0:
        raise DataError("The table has no rows to learn from. Check its source and its filters.")
    if label is not None:
        label = label.fitted(share, group, earlier and earlier.label)
    scalings, known = (
        _fit_numbers(share, group, specs) if earlier is None else (earlier.scalings, earlier.known)
    )
    # A cross may hold buckets, so values are counted once those are known.
    vocabularies = _fit_vocabularies(share, group, Features(specs, scalings, known))
    return Features(specs, scalings, known | vocabularies, label)


def _fit_numbers(
    share: Share, group: Group, specs: FeatureSpecs
) -> tuple[list[Scaling], dict[str, pa.Array]]:
    cut = [spec for spec in specs.sparse if isinstance(spec, Bucketed)]
    read = list(dict.fromkeys([spec.column for spec in specs.dense] + [spec.column for spec in cut]))
    if not read:
        return [], {}
    moments = [ColumnMoments(spec) for spec in specs.dense]
    samples: list[list[np.ndarray]] = [[np.empty(0)] for _ in cut]
    row = share.start
    for batch in share.arrow(read):
        for each in moments:
            each.add_values(batch)
        lots = mix(np.arange(row, row + batch.num_rows, dtype=np.uint64)) % np.uint64(share.total_rows)
        drawn = pa.array(lots < _SAMPLE_ROWS)
        for spec, sample in zip(cut, samples, strict=True):
            sample.append(columns.numbers(batch.column(spec.column).filter(drawn)))
        row += batch.num_rows
    ranks = group.all_gather_objects((moments, list(map(np.concatenate, samples))))
    totals = [ColumnMoments(spec) for spec in specs.dense]
    for theirs, _ in ranks:
        for total, part in zip(totals, theirs, strict=True):
            total.add(part.counts, part.means, part.squares)
    bounds = {
        spec.name: pa.array(quantile_bounds(np.concatenate([own[index] for _, own in ranks]), spec.buckets))
        for index, spec in enumerate(cut)
    }
    return [total.scaling() for total in totals], bounds


class ColumnMoments:
    """Counts, means and summed squared deviations of the finite values, merged as by Chan and others."""

    def __init__(self, spec: Dense) -> None:
        self._spec = spec
        self.counts = self.means = self.squares = np.empty(0)

    def add_values(self, batch: pa.RecordBatch) -> None:
        self.add_matrix(dense_values(self._spec, batch, len(self.means) or self._spec.width))

    def add_matrix(self, values: np.ndarray) -> None:
        finite = np.isfinite(values)
        counts = finite.sum(axis=0)
        means = np.where(finite, values, 0).sum(axis=0) / counts.clip(1)
        self.add(counts, means, np.square(np.where(finite, values - means, 0)).sum(axis=0))

    def add(self, counts: np.ndarray, means: np.ndarray, squares: np.ndarray) -> None:
        if not len(self.means):
            self.counts, self.means, self.squares = counts, means, squares
        elif len(means) == len(self.means):
            share, gap = counts / (self.counts + counts).clip(1), means - self.means
            self.squares = self.squares + squares + gap**2 * self.counts * share
            self.counts, self.means = self.counts + counts, self.means + gap * share
        elif len(means):
            raise columns.width_error(self._spec.column, len(means), len(self.means))

    def scaling(self) -> Scaling:
        if not len(self.means):
            raise DataError(f"Column {self._spec.column!r} holds no vector with values. Leave it out.")
        deviations = np.sqrt(self.squares / self.counts.clip(1))
        is_constant = deviations <= 1e-12 * np.abs(self.means)
        return Scaling(self.means, np.where(is_constant, 1.0, deviations))


def quantile_bounds(sample: np.ndarray, buckets: int) -> np.ndarray:
    """The lowest value of each bucket but the first.

    A value counts as one bucket's worth at most. So a column that is mostly 0 keeps buckets for the rest.
    """
    values, counts = np.unique(sample[np.isfinite(sample)], return_counts=True)
    if len(values) <= buckets:
        return values[1:]
    heaviest = np.sort(counts)[::-1][:buckets]
    # What a bucket would hold if the heaviest k values each had one to themselves.
    worths = (counts.sum() - np.cumsum(heaviest) + heaviest) / (buckets - np.arange(buckets))
    worth = worths[np.argmax(heaviest <= worths)]
    masses = np.minimum(counts, worth)
    numbers = (np.cumsum(masses) - masses / 2) // worth
    return values[1:][np.diff(numbers) > 0]


def _fit_vocabularies(share: Share, group: Group, features: Features) -> dict[str, pa.Array]:
    specs = features.specs
    counted = [spec for spec in specs.sparse if not isinstance(spec, Bucketed) and spec.hash_buckets is None]
    if not counted:
        return {}
    counters = {
        spec.name: _Counter(isinstance(spec, Categorical) and specs.kinds[spec.column].endswith("strings"))
        for spec in counted
    }
    read = [spec.column for spec in specs.sparse if not isinstance(spec, Cross)]
    histories = [spec for spec in specs.histories if spec.of in counters]
    for batch in share.arrow(list(dict.fromkeys([*read, *(spec.column for spec in histories)]))):
        for history in histories:
            latest, _, _ = columns.latest(batch.column(history.column), history.separator, history.length)
            counters[history.of].add_values(latest)
        for name, (values, _) in features.values(batch).items():
            if name in counters:
                counters[name].add_values(values)
    vocabularies = {}
    for spec in counted:
        counter = counters.pop(spec.name)
        for rank, counts in enumerate(group.all_gather_objects(counter.totals())):
            if rank != group.rank:
                counter.add(counts)
        totals = counter.totals()
        kept = totals.filter(pc.greater_equal(totals["count"], spec.min_count))
        earlier = features.known.get(spec.name, pa.array([], kept["value"].type))
        if len(earlier):
            kept = kept.filter(pc.invert(pc.is_in(kept["value"], earlier)))
        kept = kept.sort_by([("count", "descending"), ("value", "ascending")])
        kept = kept.slice(0, spec.max_size and spec.max_size - len(earlier))
        vocabularies[spec.name] = pa.concat_arrays([earlier, *kept["value"].chunks])
    return vocabularies


class _Counter:
    """How often each value occurs, in memory that follows the number of distinct values."""

    def __init__(self, holds_strings: bool) -> None:
        schema = pa.schema({"value": pa.string() if holds_strings else pa.int64(), "count": pa.int64()})
        self._parts = [schema.empty_table()]
        self._unmerged = 0

    def add_values(self, values: pa.Array) -> None:
        if pa.types.is_dictionary(values.type):
            counts = np.bincount(values.indices.drop_null().to_numpy(), minlength=len(values.dictionary))
            distinct, counts = values.dictionary.filter(pa.array(counts > 0)), counts[counts > 0]
        else:
            distinct, counts = pc.value_counts(values).flatten()
        self.add(pa.table({"value": columns.plain(distinct), "count": counts}).drop_null())

    def add(self, counts: pa.Table) -> None:
        self._parts.append(counts)
        self._unmerged += counts.num_rows
        if self._unmerged > max(_UNMERGED_VALUES, self._parts[0].num_rows):
            self.totals()

    def totals(self) -> pa.Table:
        if self._unmerged:
            merged = pa.concat_tables(self._parts).group_by("value", use_threads=False)
            summed = merged.aggregate([("count", "sum")])
            self._parts = [pa.table({"value": summed["value"], "count": summed["count_sum"]})]
            self._unmerged = 0
        return self._parts[0]
