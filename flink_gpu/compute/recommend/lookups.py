"""One batch's use of a pack: from ids to pooled vectors, and from their gradients back to rows.

Shapes: B rows of a batch, S tables with one id a row, F all tables, M listed keys, D columns.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flink_gpu.compute.recommend.packs import Pack, Route
from flink_gpu.errors import DataError, UsageError
from flink_gpu.kernels.sparse_update import take_rows

_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)


class Bags(NamedTuple):
    """The lists of one input. Value `i` belongs to row `rows[i]` of the batch."""

    ids: Tensor
    offsets: Tensor
    rows: Tensor
    weights: Tensor | None

    @staticmethod
    def of(batch: Mapping[str, Any], name: str, device: torch.device, checked: bool) -> Bags:
        lists = batch.get(f"{name}.ids", batch.get(name))
        if not isinstance(lists, tuple):
            raise UsageError(
                f"The batch needs lists of ids as {name!r}. Pass ragged=[{name!r}] to ctx.batches, or a pair "
                "of values and offsets."
            )
        ids, offsets = integers(lists[0], name, device), integers(lists[1], name, device).long()
        weights = batch.get(f"{name}.weights")
        if weights is not None:
            weights = torch.as_tensor(weights[0] if isinstance(weights, tuple) else weights)
            weights = weights.to(device, torch.float32)
        if checked and not (
            ids.dim() == offsets.dim() == 1
            and offsets[:1].tolist() + offsets[-1:].tolist() == [0, len(ids)]
            and bool((offsets.diff() >= 0).all())
            and (weights is None or weights.shape == ids.shape)
        ):
            raise DataError(
                f"The lists of {name!r} are malformed. Offsets must rise from 0 to the number of ids, and "
                "each id needs one weight."
            )
        return Bags(ids, offsets, torch.repeat_interleave(offsets.diff(), output_size=len(ids)), weights)

    def factors(self, pooling: str | None) -> Tensor:
        """What each value's vector is multiplied by."""
        weights = self.weights
        if weights is None:
            weights = torch.ones(len(self.ids), dtype=torch.float32, device=self.ids.device)
        if pooling == "sum":
            return weights
        sizes = weights.abs() if pooling == "mean" else weights.square()
        norms = weights.new_zeros(len(self.offsets) - 1).index_add_(0, self.rows, sizes)
        norms = norms if pooling == "mean" else norms.sqrt()
        return weights / norms.clamp_min(1e-30).index_select(0, self.rows)


def integers(ids: Any, name: str, device: torch.device) -> Tensor:
    if not isinstance(ids, Tensor) and hasattr(ids, "dtype"):
        ids = torch.as_tensor(ids)
    if not isinstance(ids, Tensor) or ids.dtype not in _INTEGERS:
        found = "nothing" if ids is None else getattr(ids, "dtype", f"a {type(ids).__name__}")
        raise UsageError(
            f"The batch needs a tensor of integer ids as {name!r}, but has {found}. "
            "gpu.recommend.fit_features turns other values into ids."
        )
    return ids.to(device)


class Lookup:
    """`keys_BS` are those of the pack's first tables. `lists` has a first key and bags for each other."""

    def __init__(self, pack: Pack, keys_BS: Tensor, lists: Sequence[tuple[int, Bags]]) -> None:
        self.pack = pack
        self.route: Route | None = None
        self._rows, self._singles = keys_BS.shape
        self.keys_M = keys_BS.reshape(-1)
        self._has_lists = bool(lists)
        if not lists:
            return
        self.keys_M = torch.cat([self.keys_M, *(bags.ids.long() + first for first, bags in lists)])
        poolings = [table.pooling for table in pack.tables.values()][self._singles :]
        factors, starts, places, done = [], [], [], 0
        for index, (_, bags) in enumerate(lists):
            factors.append(bags.factors(poolings[index]))
            starts.append(bags.offsets[:-1] + done)
            places.append(bags.rows * len(pack.names) + self._singles + index)
            done += len(bags.ids)
        self._factors, self._starts, self._places = map(torch.cat, (factors, starts, places))

    def pool(self, source: Tensor, indices_M: Tensor) -> Tensor:
        """The batch's vectors, [B, F, D], where key `i` has the vector `source[indices_M[i]]`."""
        rows, width, split = self._rows, self.pack.width, self._rows * self._singles
        single_BSD = take_rows(source, indices_M[:split]).view(rows, self._singles, width)
        if not self._has_lists:
            return single_BSD
        pooled = torch.nn.functional.embedding_bag(
            indices_M[split:], source, self._starts, mode="sum", per_sample_weights=self._factors
        )
        pooled = pooled.view(len(self.pack.names) - self._singles, rows, width).transpose(0, 1)
        return torch.cat([single_BSD, pooled], dim=1)

    def unpool(self, gradients_BFD: Tensor) -> Tensor:
        """The gradient of each key's vector, [M, D]."""
        width = self.pack.width
        single = gradients_BFD[:, : self._singles].reshape(-1, width)
        if not self._has_lists:
            return single
        listed = gradients_BFD.reshape(-1, width).index_select(0, self._places)
        return torch.cat([single, listed.mul_(self._factors[:, None])])


class Embedded(Mapping[str, Tensor]):
    """A batch's vectors. `embedded[name]` is one table's, of shape [rows, dim]."""

    def __init__(self, names: Sequence[tuple[str, ...]], packs: Sequence[Tensor]) -> None:
        self.packs = dict(zip(names, packs, strict=True))
        """A tensor of [rows, tables, dim] for each width, by the names of its tables."""
        self._views: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if not self._views:
            # All at once: the gradient of each separate view would be as large as its whole pack.
            for names, vectors in self.packs.items():
                self._views.update(zip(names, vectors.unbind(1), strict=True))
        return self._views[name]

    def __iter__(self) -> Iterator[str]:
        return (name for names in self.packs for name in names)

    def __len__(self) -> int:
        return sum(map(len, self.packs))

    def stack(self, names: Sequence[str] | None = None) -> Tensor:
        """The vectors of these tables of one width, or of all, as [rows, tables, dim]."""
        names = tuple(self if names is None else names)
        if names in self.packs:
            return self.packs[names]
        for own, vectors in self.packs.items():
            if names and names[0] in own and own[(first := own.index(names[0])) :][: len(names)] == names:
                return vectors[:, first : first + len(names)]
        return torch.stack([self[name] for name in names], 1)

    def concat(self, names: Sequence[str] | None = None) -> Tensor:
        """The vectors of these tables, or of all, side by side: [rows, sum of dims]."""
        names = tuple(self if names is None else names)
        if names in self.packs:
            return self.packs[names].flatten(1)
        return torch.cat([self[name] for name in names], dim=1)
