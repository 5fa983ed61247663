"""The means and deviations of a stream's numbers, which are only known as it goes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from flink_gpu.compute.lists import to_offsets
from flink_gpu.compute.recommend.feature_fitting import ColumnMoments
from flink_gpu.compute.recommend.features import CLIP, Scaling, dense_values
from flink_gpu.compute.recommend.keyed_features import KeyedFeatures
from flink_gpu.compute.recommend.specs import Dense
from flink_gpu.compute.recommend.targets import LABEL, Quantity, Targets
from flink_gpu.distributed.collectives import Group

# A warm start's scales weigh as much as this many rows.
_EARLIER_ROWS = 1e6


class UnscaledFeatures(KeyedFeatures):
    """They leave the numbers to `RunningScales`, since they run ahead of it on another thread."""

    def _dense(self, batch: pa.RecordBatch) -> np.ndarray:
        dense, start = np.empty((batch.num_rows, self.dense_width)), 0
        for spec, scaling in zip(self.specs.dense, self.scalings, strict=True):
            dense[:, start : start + len(scaling.means)] = dense_values(spec, batch, len(scaling.means))
            start += len(scaling.means)
        return dense


class RunningScales:
    """Those of the dense features, and then those of the labels that are numbers."""

    def __init__(self, features: KeyedFeatures, targets: Targets, *, are_fitted: bool) -> None:
        self._features, self._targets = features, targets
        widths = [len(scaling.means) for scaling in features.scalings]
        self._spans, self._width = list(pairwise(to_offsets(widths))), sum(widths)
        self._is_plain = np.repeat(
            [spec.transform == "none" for spec in features.specs.dense], widths
        ).astype(bool)
        self._numbers = {at: label for at, label in enumerate(targets.labels) if isinstance(label, Quantity)}
        means = np.concatenate(
            [*(each.means for each in features.scalings), [n.mean for n in self._numbers.values()]]
        )
        deviations: list[Any] = [
            *(each.deviations for each in features.scalings),
            [n.deviation for n in self._numbers.values()],
        ]
        counts = np.full(len(means), _EARLIER_ROWS * are_fitted)
        self._moments = ColumnMoments(Dense("all"))
        self.load_state_dict(
            {"counts": counts, "means": means, "squares": np.concatenate(deviations) ** 2 * counts}
        )

    def unscaled(self) -> UnscaledFeatures:
        """The transform whose batches `learn` and `apply` take."""
        labels = (
            Quantity(each.column) if isinstance(each, Quantity) else each for each in self._targets.labels
        )
        targets, features = dataclasses.replace(self._targets, labels=tuple(labels)), self._features
        return UnscaledFeatures(features.specs, features.scalings, features.known, targets)

    def learn(self, batch: Mapping[str, Any], group: Group) -> None:
        if len(self._moments.means):
            labels = np.asarray(batch[LABEL]).reshape(-1, self._targets.width)[:, list(self._numbers)]
            own = ColumnMoments(Dense("all"))
            own.add_matrix(np.concatenate([np.asarray(batch["dense"])[:, : self._width], labels], axis=1))
            for part in group.all_gather_objects(own):
                self._moments.add(part.counts, part.means, part.squares)
            self._scaling = self._moments.scaling()

    def apply(self, batch: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The batch's `dense` and `label`, as `Features` with these scales would give them."""
        dense, labels, width = np.asarray(batch["dense"]), np.asarray(batch[LABEL]), self._width
        means, deviations = self._scaling.means, self._scaling.deviations
        if width:
            raw = dense[:, :width]
            scaled = ((raw - means[:width]) / deviations[:width]).clip(-CLIP, CLIP)
            scaled[np.isnan(scaled)] = 0
            if self._is_plain.any():
                scaled = np.where(self._is_plain, np.where(np.isfinite(raw), raw, means[:width]), scaled)
            dense[:, :width] = scaled
        for column, at in enumerate(self._numbers, width):
            own = labels.reshape(-1, self._targets.width)[:, at]
            own[:] = (own - means[column]) / deviations[column]
        return {"dense": dense.astype(np.float32), LABEL: labels}

    def fitted(self) -> KeyedFeatures:
        """The features that score with the present scales."""
        means, deviations, labels = self._scaling.means, self._scaling.deviations, list(self._targets.labels)
        for column, (at, label) in enumerate(self._numbers.items(), self._width):
            labels[at] = Quantity(label.column, float(means[column]), float(deviations[column]))
        scalings = [Scaling(means[start:stop], deviations[start:stop]) for start, stop in self._spans]
        targets = dataclasses.replace(self._targets, labels=tuple(labels))
        return KeyedFeatures(self._features.specs, scalings, self._features.known, targets)

    def state_dict(self) -> dict[str, np.ndarray]:
        return {name: getattr(self._moments, name) for name in ("counts", "means", "squares")}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        vars(self._moments).update(state)
        self._scaling = self._moments.scaling() if len(state["means"]) else Scaling(np.zeros(0), np.zeros(0))
