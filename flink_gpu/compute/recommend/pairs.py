"""What two towers are trained to predict: each row's item, among those of the other rows in its batch.

Shapes: B rows, D values in a tower's vector.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from flink_gpu.compute.recommend import columns
from flink_gpu.compute.recommend.metrics import PairMetrics, weighted_means
from flink_gpu.compute.recommend.targets import LABEL, ROW_WEIGHT, Share
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import DataError
from flink_gpu.kernels.category_keys import KeyIndex, mix

_MEASURED_AT_ONCE = 2048


@dataclass(frozen=True, eq=False)
class Pairs:
    """`user` and `item` are the columns that each tower reads, with that of the ids first."""

    user: tuple[str, ...]
    item: tuple[str, ...]
    dim: int
    temperature: float
    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64), repr=False)
    log_counts: np.ndarray = field(default_factory=lambda: np.zeros(1), repr=False)
    """For an item that training lacks, and then for each of `keys`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Pairs, (self.user, self.item, self.dim, self.temperature, self.keys, self.log_counts)

    @property
    def columns(self) -> list[str]:
        return [self.item[0]]

    @property
    def width(self) -> int:
        """The user's vector, and then the item's."""
        return 2 * self.dim

    @property
    def asked(self) -> Any:
        return self.user, self.item

    def check_columns(self, schema: pa.Schema) -> None:
        """The ids are features too, and are checked with those."""

    def fitted(self, share: Share, group: Group, earlier: Any = None) -> Pairs:
        keys, counts = np.zeros(0, np.uint64), np.zeros(0)
        for batch in share.arrow(self.columns):
            keys, counts = _summed([(keys, counts), (self._keys(batch), np.ones(batch.num_rows))])
        keys, counts = _summed(group.all_gather_objects((keys, counts)))
        if len(keys) < 2 and earlier is None:
            raise DataError(
                f"Column {self.item[0]!r} names one item, so there is nothing to rank it against."
            )
        return dataclasses.replace(self, keys=keys, log_counts=np.log(np.append(1, counts)))

    def __call__(self, batch: pa.RecordBatch) -> dict[str, np.ndarray]:
        """`label` has a number for each row's item, and the log of how often it occurs."""
        keys = self._keys(batch)
        numbers = (mix(keys) >> np.uint64(11)).astype(np.float64)
        return {LABEL: np.stack([numbers, self.log_counts[self._index.find(keys)]], 1)}

    def losses(self, outputs: Tensor, labels_B2: Tensor) -> Tensor:
        """A popular item is a negative more often, so its scores lose its log count (Yi and others, 2019)."""
        (users_BD, items_BD), (numbers_B, log_counts_B) = outputs.chunk(2, 1), labels_B2.T
        logits_BB = torch.addmm(-log_counts_B.float(), users_BD, items_BD.T, alpha=1 / self.temperature)
        # The same item in another row is no negative.
        is_twin_BB = (numbers_B[:, None] == numbers_B).fill_diagonal_(False)
        own_B = torch.arange(len(outputs), device=outputs.device)
        return torch.nn.functional.cross_entropy(
            logits_BB.masked_fill_(is_twin_BB, -math.inf), own_B, reduction="none"
        )

    def measure(
        self, outputs: Tensor, rows: Mapping[str, Tensor], group: Group, by: None = None
    ) -> PairMetrics:
        order = torch.randperm(len(outputs), generator=torch.Generator().manual_seed(0))
        losses = torch.cat(
            [self.losses(outputs[part], rows[LABEL][part]) for part in order.split(_MEASURED_AT_ONCE)]
        )
        count, _, (loss,) = weighted_means(
            [losses], rows.get(ROW_WEIGHT, torch.ones(len(order)))[order], group
        )
        return PairMetrics(loss, count)

    def to_json(self) -> dict[str, Any]:
        """Only training needs the counts."""
        return {name: getattr(self, name) for name in ("user", "item", "dim", "temperature")}

    @staticmethod
    def from_json(saved: Mapping[str, Any]) -> Pairs:
        return Pairs(
            tuple(saved["user"]), tuple(saved["item"]), int(saved["dim"]), float(saved["temperature"])
        )

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(self.keys, 1, 0)

    def _keys(self, batch: pa.RecordBatch) -> np.ndarray:
        if (items := batch.column(self.item[0])).null_count:
            raise DataError(f"The item {self.item[0]!r} is NULL in some rows. Filter them out first.")
        return columns.keys_of(items)


def _summed(parts: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    keys, counts = map(np.concatenate, zip(*parts, strict=True))
    distinct, places = np.unique(keys, return_inverse=True)
    return distinct, np.bincount(places, counts)
