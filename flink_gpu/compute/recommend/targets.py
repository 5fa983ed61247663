"""What a network is trained to predict: labels of two values, and numbers.

Shapes: B rows, L labels.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from flink_gpu import checks
from flink_gpu.compute.recommend import columns, metrics
from flink_gpu.compute.recommend.labels import Label
from flink_gpu.compute.recommend.specs import NUMBERS, column_kind
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import DataError, UsageError

LABEL, ROW_WEIGHT = "label", "row_weight"
"""The entries that an objective adds to a batch."""
# A scale of 0 would give the constant itself, and lose the order of the rows.
_SCALES = torch.linspace(1, 0, 51).clamp_min(0.002)
# In nats over all held-out rows. On a few rows, chance alone gains this much.
_LEAST_GAIN = 1.0


class Share(Protocol):
    """One rank's rows of a table, which begin at row `start`."""

    start: int
    total_rows: int

    def arrow(self, columns: Any) -> Iterator[pa.RecordBatch]: ...


@dataclass(frozen=True)
class Quantity:
    """A label that is a number. The network predicts it in deviations from its mean."""

    column: str
    mean: float = 0.0
    deviation: float = 1.0

    def check_column(self, schema: pa.Schema) -> None:
        column_kind(schema, self.column, NUMBERS, "a label of a regression")

    def __call__(self, batch: pa.RecordBatch) -> np.ndarray:
        values = columns.numbers(batch.column(self.column))
        if not np.isfinite(values).all():
            raise DataError(
                f"The label {self.column!r} is NULL or not finite in some rows. Filter them out first."
            )
        return (values - self.mean) / self.deviation


@dataclass(frozen=True)
class Targets:
    """The labels, and the column that weighs the rows. Of several labels, a NULL one is not learnt."""

    labels: tuple[Label | Quantity, ...]
    weight: str | None = None
    mean_weight: float = 1.0
    calibration: tuple[tuple[float, float], ...] = ()
    """For each label, a scale and a shift of the network's output."""

    @staticmethod
    def create(
        schema: pa.Schema, label: Any, positive: Any = None, regression: Any = (), weight: str | None = None
    ) -> Targets:
        names = [checks.check_text(name, "label") for name in _listed(label)]
        numbers = names if regression is True else _listed(regression or ())
        if not names or len(set(names)) < len(names):
            raise UsageError(f"label must name one column, or several different ones, not {label!r}.")
        _refuse_strays("regression", numbers, names)
        positives = _positives(positive, [name for name in names if name not in numbers])
        labels = (Quantity(n) if n in numbers else Label.create(schema, n, positives.get(n)) for n in names)
        targets = Targets(tuple(labels), None if weight is None else checks.check_text(weight, "weight"))
        targets.check_columns(schema)
        return targets

    @property
    def names(self) -> list[str]:
        return [label.column for label in self.labels]

    @property
    def columns(self) -> list[str]:
        return [*self.names, *filter(None, [self.weight])]

    @property
    def width(self) -> int:
        """The network's outputs for a row."""
        return len(self.labels)

    @property
    def asked(self) -> Any:
        """What the user chose, without what fitting has found."""
        return [(label.column, getattr(label, "positive", None)) for label in self.labels], self.weight

    def check_columns(self, schema: pa.Schema) -> None:
        for label in self.labels:
            label.check_column(schema)
        if self.weight is not None:
            column_kind(schema, self.weight, NUMBERS, "the rows' weight")

    def fitted(self, share: Share, group: Group, earlier: Any = None) -> Targets:
        """With each label's other value or its scale. An `earlier` model's outputs keep their meaning."""
        labels: list[Label | Quantity] = []
        for at, label in enumerate(self.labels):
            batches = (self._known(batch, label)[0] for batch in share.arrow([label.column]))
            if isinstance(label, Label):
                labels.append(label.fitted(batches, group, needs_both=earlier is None))
            else:
                labels.append(
                    earlier.labels[at] if earlier else _scaled(label, list(map(label, batches)), group)
                )
        mean_weight = 1.0
        if self.weight is not None:
            own = sum(float(self._weights(batch).sum()) for batch in share.arrow([self.weight]))
            if not (mean_weight := sum(group.all_gather_objects(own)) / share.total_rows):
                raise DataError(f"The weight {self.weight!r} is 0 in every row. Leave out weight.")
        return Targets(tuple(labels), self.weight, mean_weight)

    def spelled(self, schema: pa.Schema, positive: Any) -> Targets:
        """For a table that has other `positive` values than training's."""
        positives = _positives(positive, [label.column for label in self.labels if isinstance(label, Label)])
        labels = (
            Label.create(schema, each.column, positives[each.column]) if each.column in positives else each
            for each in self.labels
        )
        return dataclasses.replace(self, labels=tuple(labels))

    def with_negatives(self, share: Share, group: Group) -> Targets:
        labels = list(self.labels)
        for at, label in enumerate(labels):
            if isinstance(label, Label) and label.negative is None:
                batches = (self._known(batch, label)[0] for batch in share.arrow([label.column]))
                labels[at] = label.fitted(batches, group, needs_both=False)
        return dataclasses.replace(self, labels=tuple(labels))

    def __call__(self, batch: pa.RecordBatch) -> dict[str, np.ndarray]:
        """`label` has a column for each of several labels, with NaN for NULL."""
        if len(self.labels) == 1:
            values = self.labels[0](batch).astype(np.float32, copy=False)
        else:
            values = np.full((batch.num_rows, len(self.labels)), np.nan, np.float32)
            for at, label in enumerate(self.labels):
                known, rows = self._known(batch, label)
                values[rows, at] = label(known)
        if self.weight is None:
            return {LABEL: values}
        return {LABEL: values, ROW_WEIGHT: (self._weights(batch) / self.mean_weight).astype(np.float32)}

    def losses(self, outputs_BL: Tensor, labels: Tensor) -> Tensor:
        """Each row's loss."""
        if len(self.labels) == 1:
            return _losses(self.labels[0], outputs_BL.squeeze(1), labels)
        parts = zip(self.labels, outputs_BL.unbind(1), labels.nan_to_num().unbind(1), strict=True)
        return (torch.stack([_losses(*part) for part in parts], 1) * ~labels.isnan()).sum(1)

    def predictions(self, outputs_BL: Tensor) -> list[Tensor]:
        """For each label, the probabilities or the numbers."""
        return [
            outputs.sigmoid() if isinstance(label, Label) else outputs.double() * label.deviation + label.mean
            for label, outputs in zip(self.labels, self._calibrated(outputs_BL).unbind(1), strict=True)
        ]

    def measure(
        self,
        outputs_BL: Tensor,
        rows: Mapping[str, Tensor],
        group: Group,
        by: tuple[np.ndarray, int] | None = None,
    ) -> metrics.Result:
        """`rows` is what calls gave for them. `by` is each row's group, and how many of its best count."""
        results: dict[str, metrics.OneResult] = {}
        for label, is_known, outputs, labels, weights in self._by_label(self._calibrated(outputs_BL), rows):
            result: metrics.Metrics | metrics.RegressionMetrics
            if isinstance(label, Label):
                result, gains = metrics.measure(outputs, labels, group, weights), labels
            else:
                result = metrics.measure_numbers(outputs, labels, label.deviation, group, weights)
                # Standardising in float32 leaves a label of 0 a little beside it.
                gains = (labels - float(np.float32(-label.mean / label.deviation))) * label.deviation
            if by is not None:
                found = metrics.measure_groups(
                    by[0][is_known.numpy()], outputs.numpy(), gains.numpy(), by[1], group
                )
                result = dataclasses.replace(result, **found)
            results[label.column] = result
        return results if len(results) > 1 else results[self.names[0]]

    def calibrated(
        self, outputs_BL: Tensor, rows: Mapping[str, Tensor], share: Share, group: Group
    ) -> Targets:
        """Drawn towards the constant, as far as held-out `rows` leave in doubt that it is worse."""
        sums = torch.zeros(len(self.labels), 2, dtype=torch.float64)
        for batch in share.arrow(list(dict.fromkeys(self.columns))):
            encoded = {name: torch.from_numpy(values) for name, values in self(batch).items()}
            for at, (*_, labels, weights) in enumerate(
                self._by_label(torch.empty(len(batch), self.width), encoded)
            ):
                sums[at] += torch.stack([(weights * labels).sum(), weights.sum()])
        means, calibration = group.all_reduce(sums).T[0] / sums.T[1], []
        for mean, (label, _, outputs, labels, weights) in zip(
            means, self._by_label(outputs_BL, rows), strict=True
        ):
            constant = float(mean.logit(1e-6) if isinstance(label, Label) else mean)
            plain = _losses(label, torch.full_like(outputs, constant), labels)
            excesses = [
                _losses(label, constant + scale * (outputs - constant), labels) - plain for scale in _SCALES
            ]
            terms = (torch.stack(excesses) * weights).double()
            totals = group.all_reduce(
                torch.stack([terms.sum(1), terms.square().sum(1), torch.ones_like(terms).sum(1)])
            )
            errors = (totals[1] - totals[0].square() / totals[2].clamp_min(1)).clamp_min(0).sqrt()
            scale = float(_SCALES[(totals[0] + errors + _LEAST_GAIN * (_SCALES[-1] < _SCALES)).argmin()])
            calibration.append((scale, (1 - scale) * constant))
        return dataclasses.replace(self, calibration=tuple(calibration))

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @staticmethod
    def from_json(saved: Mapping[str, Any]) -> Targets:
        if "labels" not in saved:  # Format 1.
            return Targets((Label(**saved),))
        labels = tuple((Label if "positive" in each else Quantity)(**each) for each in saved["labels"])
        calibration = tuple((float(scale), float(shift)) for scale, shift in saved["calibration"])
        return Targets(labels, saved["weight"], saved["mean_weight"], calibration)

    def _calibrated(self, outputs_BL: Tensor) -> Tensor:
        if not self.calibration:
            return outputs_BL
        scales_L, shifts_L = outputs_BL.new_tensor(self.calibration).T
        return outputs_BL * scales_L + shifts_L

    def _by_label(
        self, outputs_BL: Tensor, rows: Mapping[str, Tensor]
    ) -> Iterator[tuple[Label | Quantity, Tensor, Tensor, Tensor, Tensor]]:
        """Each label, which rows have it, and their outputs, labels and weights."""
        labels_BL, weights_B = (
            rows[LABEL].reshape(outputs_BL.shape),
            rows.get(ROW_WEIGHT, torch.ones(len(outputs_BL))),
        )
        for label, outputs, labels in zip(
            self.labels, outputs_BL.unbind(1), labels_BL.unbind(1), strict=True
        ):
            is_known = ~labels.isnan()
            yield label, is_known, outputs[is_known], labels[is_known], weights_B[is_known]

    def _known(self, batch: pa.RecordBatch, label: Label | Quantity) -> tuple[pa.RecordBatch, Any]:
        """The rows that count for a label, and their places."""
        if len(self.labels) == 1 or not batch.column(label.column).null_count:
            return batch, slice(None)
        is_known = pc.is_valid(batch.column(label.column))
        return batch.select([label.column]).filter(is_known), is_known.to_numpy(zero_copy_only=False)

    def _weights(self, batch: pa.RecordBatch) -> np.ndarray:
        weights = columns.numbers(batch.column(self.weight))
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise DataError(
                f"The weight {self.weight!r} is NULL, negative or not finite in some rows. Filter them out."
            )
        return weights


def _losses(label: Label | Quantity, outputs: Tensor, labels: Tensor) -> Tensor:
    if isinstance(label, Label):
        return binary_cross_entropy_with_logits(outputs, labels, reduction="none")
    return (outputs - labels).square() / 2


def _scaled(label: Quantity, parts: Sequence[np.ndarray], group: Group) -> Quantity:
    values = np.concatenate([np.zeros(0), *parts])
    count, total = np.sum(group.all_gather_objects((len(values), values.sum())), axis=0)
    if not count:
        raise DataError(f"The label {label.column!r} is NULL in every row. Leave it out.")
    squares = sum(group.all_gather_objects(float(np.square(values - total / count).sum())))
    return Quantity(label.column, float(total / count), math.sqrt(squares / count) or 1.0)


def _listed(names: Any) -> list[Any]:
    return list(names) if isinstance(names, list | tuple) else [names]


def _positives(positive: Any, labels: Sequence[str]) -> Mapping[str, Any]:
    """One value is that of every label."""
    if positive is not None and not labels:
        raise UsageError("A regression has no positive value. Leave out positive.")
    positives = (
        positive
        if isinstance(positive, Mapping)
        else dict.fromkeys(labels if positive is not None else (), positive)
    )
    _refuse_strays("positive", positives, labels)
    return positives


def _refuse_strays(argument: str, given: Collection[str], labels: Sequence[str]) -> None:
    if strays := [name for name in given if name not in labels]:
        raise UsageError(
            f"{argument} names {strays[0]!r}, which is not among the labels that it can name: {labels}."
        )
