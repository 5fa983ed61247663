"""Where one rank keeps its rows of one width: on the device, on the host behind a cache, or in files.

Shapes: M listed ids, U distinct ids, D columns.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from flink_gpu.kernels.category_keys import deduplicate
from flink_gpu.kernels.sparse_update import SparseOptimizer, sum_rows, take_rows, zeros

VECTORS = "vectors"
# Above rounding noise, so that a gradient that should be 0 does not become a whole Adagrad step.
_EPSILON = 1e-8
# How many sweeps of the clock a row outlasts at most, once it is no longer used.
_MOST_CREDIT = 3


def row_bytes(width: int, rule: str | None) -> int:
    """What a row takes on the device, with its optimizer's state and scratch space."""
    states = {None: 0, "sgd": 1, "rowwise_adagrad": 2, "adagrad": width + 1, "adam": 2 * width + 1}
    return 4 * (width + states[rule])


class TableMemory:
    """Rows on the device. Without a `rule`, they can only be read."""

    def __init__(self, rows: int, width: int, device: torch.device, rule: str | None, rate: float) -> None:
        self.table = zeros(rows, width, device)
        self.optimizer = None if rule is None else SparseOptimizer(self.table, rule, rate, epsilon=_EPSILON)
        state = {} if self.optimizer is None else self.optimizer.state
        self.steps: Tensor | None = state.get("steps")
        self._on_device = {VECTORS: self.table} | {key: each for key, each in state.items() if each.dim()}

    def tensors(self) -> dict[str, Tensor]:
        """The vectors and the optimizer's state, each with all rows, to read or to write."""
        return self._on_device

    def read(self, ids_M: Tensor) -> Tensor:
        return take_rows(self.table, ids_M)

    def renew(self, ids_U: Tensor, vectors_UD: Tensor) -> None:
        """Give rows other vectors, and have the optimizer forget them. Both arguments are on the host."""
        _renew(self._on_device, ids_U.to(self.table.device), vectors_UD.to(self.table.device))

    def update(self, ids_M: Tensor, gradients_MD: Tensor) -> None:
        """Take one step. `gradients_MD` may be overwritten."""
        assert self.optimizer is not None
        if len(ids_M):
            self.optimizer.step(ids_M, gradients_MD)
        elif self.steps is not None:
            # The other ranks count this step.
            self.steps += 1


class CachedStore(TableMemory):
    """Rows on the host, of which `capacity` are on the device at a time, and are trained there.

    A clock chooses the rows that leave: each use earns a row credit, and each sweep takes one.
    """

    def __init__(
        self, rows: int, width: int, device: torch.device, rule: str | None, rate: float, capacity: int
    ) -> None:
        super().__init__(capacity, width, device, rule, rate)
        self.hits = self.misses = 0
        self._on_host = {
            key: zeros(rows, each.shape[1], torch.device("cpu")) for key, each in self._on_device.items()
        }
        self._slot_of = np.full(rows, -1, np.int32)
        self._row_in = np.full(capacity, -1, np.int64)
        self._credit = np.zeros(capacity, np.int8)
        self._changed = np.zeros(capacity, bool)
        self._in_use = np.zeros(capacity, bool)
        self._hand = 0

    def tensors(self) -> dict[str, Tensor]:
        self._evict(np.arange(len(self._row_in)))
        self._credit[:] = 0
        return self._on_host

    def read(self, ids_M: Tensor) -> Tensor:
        ids_U, inverse_M = deduplicate(ids_M)
        parts = [self.table.index_select(0, self._indices(slots)) for _, slots in self._admitted(ids_U, True)]
        return torch.cat(parts).index_select(0, inverse_M)

    def update(self, ids_M: Tensor, gradients_MD: Tensor) -> None:
        ids_U, inverse_M = deduplicate(ids_M)
        gradients_UD = sum_rows(gradients_MD, inverse_M, len(ids_U))
        for part, slots in self._admitted(ids_U, False):
            if part.start and self.steps is not None:
                self.steps -= 1
            super().update(self._indices(slots), gradients_UD[part])
            self._changed[slots] = True

    def renew(self, ids_U: Tensor, vectors_UD: Tensor) -> None:
        slots = self._slot_of[ids_U.numpy()].astype(np.int64)
        self._evict(slots[slots >= 0])
        _renew(self._on_host, ids_U, vectors_UD)

    def _admitted(self, ids_U: Tensor, counts: bool) -> Iterator[tuple[slice, np.ndarray]]:
        """Bring rows to the device, as many at a time as it holds, and yield each part's slots."""
        ids, capacity = ids_U.cpu().numpy(), len(self._row_in)
        for start in range(0, max(len(ids), 1), capacity):
            rows = ids[start : start + capacity]
            slots = self._slot_of[rows].astype(np.int64)
            missing = slots < 0
            held = slots[~missing]
            if counts:
                self.hits, self.misses = self.hits + len(held), self.misses + len(rows) - len(held)
                self._credit[held] = np.minimum(self._credit[held] + 1, _MOST_CREDIT)
            if len(held) < len(rows):
                slots[missing] = self._victims(len(rows) - len(held), held)
                self._evict(slots[missing])
                self._load(rows[missing], slots[missing])
            yield slice(start, start + capacity), slots

    def _victims(self, count: int, spared: np.ndarray) -> np.ndarray:
        capacity, chosen = len(self._row_in), []
        self._in_use[spared] = True
        while count:
            span = slice(self._hand, min(self._hand + max(count, 16), capacity))
            idle = span.start + np.flatnonzero((self._credit[span] == 0) & ~self._in_use[span])[:count]
            self._in_use[idle] = True
            chosen.append(idle)
            count -= len(idle)
            passed = slice(span.start, span.stop if count else int(idle[-1]) + 1)
            self._credit[passed] = np.maximum(self._credit[passed] - 1, 0)
            self._hand = passed.stop % capacity
        victims = np.concatenate(chosen)
        self._in_use[spared] = self._in_use[victims] = False
        return victims

    def _evict(self, slots: np.ndarray) -> None:
        if len(changed := slots[self._changed[slots]]):
            rows, places = torch.from_numpy(self._row_in[changed]), self._indices(changed)
            for key, cached in self._on_device.items():
                self._on_host[key].index_copy_(0, rows, cached.index_select(0, places).cpu())
        held = self._row_in[slots]
        self._slot_of[held[held >= 0]] = -1
        self._row_in[slots], self._changed[slots] = -1, False

    def _load(self, rows: np.ndarray, slots: np.ndarray) -> None:
        places = self._indices(slots)
        for key, cached in self._on_device.items():
            staged = torch.empty(len(rows), cached.shape[1], dtype=cached.dtype, pin_memory=cached.is_cuda)
            torch.index_select(self._on_host[key], 0, torch.from_numpy(rows), out=staged)
            cached.index_copy_(0, places, staged.to(cached.device, non_blocking=True))
        self._slot_of[rows], self._row_in[slots] = slots, rows

    def _indices(self, slots: np.ndarray) -> Tensor:
        return torch.from_numpy(slots).to(self.table.device)


class MappedRows(TableMemory):
    """Rows that stay in their files, and can only be read. A run has every `step`th key from its first."""

    def __init__(self, runs: Sequence[tuple[int, int, Tensor]], width: int, device: torch.device) -> None:
        super().__init__(0, width, device, None, 0.0)
        self._runs = [(first, step, vectors.numpy()) for first, step, vectors in runs]
        self._spans = np.array([(first, first + step * len(rows)) for first, step, rows in self._runs])

    def read(self, ids_M: Tensor) -> Tensor:
        """The ids ascend."""
        ids, found = ids_M.cpu().numpy(), np.empty((len(ids_M), self.table.shape[1]), np.float32)
        for (first, step, vectors), (low, high) in zip(
            self._runs, ids.searchsorted(self._spans), strict=True
        ):
            if low < high:
                rows, rests = np.divmod(ids[low:high] - first, step)
                found[low:high][rests == 0] = vectors[rows[rests == 0]]
        return torch.from_numpy(found).to(self.table.device)


def _renew(tensors: Mapping[str, Tensor], ids_U: Tensor, vectors_UD: Tensor) -> None:
    for key, tensor in tensors.items():
        if tensor.is_cpu:  # NumPy copies whole rows, where torch goes value by value.
            tensor.numpy()[ids_U.numpy()] = vectors_UD.numpy() if key == VECTORS else 0
        else:
            tensor[ids_U] = vectors_UD if key == VECTORS else 0
