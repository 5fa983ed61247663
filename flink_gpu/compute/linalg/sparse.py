"""Sparse blocks in compressed-row form, on either device.

Products with dense matrices run where the block is: SciPy or a kernel on the CPU, cuSPARSE on a GPU.
Operations that make a new pattern of entries out of two others run in SciPy, on the host.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
import torch

from flink_gpu.kernels.thin_products import sparse_times

warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks)", module=__name__)


def index_type(*sizes: int) -> torch.dtype:
    """The narrowest type that sparse libraries take for indices up to these sizes."""
    return torch.int32 if max(sizes) < 2**31 else torch.int64


LONGEST_SUM = 8192
"""One running sum of more float32 terms may be off in its fifth digit."""
# Every so many entries show how long the longest column is.
_SAMPLED = 61


@dataclass(frozen=True, eq=False)
class Csr:
    """Row r holds `values[offsets[r]:offsets[r + 1]]`, in the columns that `indices` gives.

    It answers to the names that a 2-D tensor does, so most code need not tell the two apart.
    """

    offsets: torch.Tensor
    indices: torch.Tensor
    values: torch.Tensor
    columns: int

    @staticmethod
    def from_scipy(matrix: Any) -> Csr:
        matrix = scipy.sparse.csr_array(matrix)
        parts = (np.require(part, requirements="W") for part in (matrix.indptr, matrix.indices, matrix.data))
        offsets, indices, values = map(torch.from_numpy, parts)
        kind = index_type(len(values), *matrix.shape)
        return Csr(offsets.to(kind), indices.to(kind), values, matrix.shape[1])

    @staticmethod
    def from_entries(
        rows: torch.Tensor, columns: torch.Tensor, values: torch.Tensor, shape: tuple[int, int]
    ) -> Csr:
        """Group entries by row. Repeated entries stay apart, which products treat as their sum."""
        kind = index_type(len(values), *shape)
        rows, columns = rows.to(kind), columns.to(kind)
        if values.device.type == "cpu":
            entries = scipy.sparse.coo_array((values.numpy(), (rows.numpy(), columns.numpy())), shape=shape)
            entries.has_canonical_format = True  # Skips SciPy's sort within each row.
            return Csr.from_scipy(entries.tocsr())
        return Csr.from_entries_by_sorting(rows, columns, values, shape)

    @staticmethod
    def from_entries_by_sorting(
        rows: torch.Tensor, columns: torch.Tensor, values: torch.Tensor, shape: tuple[int, int]
    ) -> Csr:
        rows, order = rows.sort(stable=True)
        offsets = torch.searchsorted(rows, torch.arange(shape[0] + 1, dtype=rows.dtype, device=rows.device))
        return Csr(offsets.to(columns.dtype), columns[order], values[order], shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.columns

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return self.offsets.nbytes + self.indices.nbytes + self.values.nbytes

    @property
    def T(self) -> Csr:
        return Csr.from_scipy(self.scipy.T).to(self.device)

    @functools.cached_property
    def scipy(self) -> Any:
        """The block as a SciPy array, which shares its memory on the CPU."""
        matrix = scipy.sparse.csr_array(self.shape, dtype=self.values[:0].cpu().numpy().dtype)
        # The constructor would copy arrays that are views of larger ones.
        parts = (self.offsets, self.indices, self.values)
        matrix.indptr, matrix.indices, matrix.data = (part.cpu().numpy() for part in parts)
        return matrix

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice | torch.Tensor) -> Csr:
        if isinstance(rows, torch.Tensor):
            lengths, entries = self.entries_of(rows)
            offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).to(self.offsets.dtype)
            return Csr(offsets, self.indices[entries], self.values[entries], self.columns)
        start, stop, _ = rows.indices(len(self))
        if (start, stop) == (0, len(self)):
            return self
        offsets = self.offsets[start : stop + 1]
        first, last = int(offsets[0]), int(offsets[-1])
        return Csr(offsets - first, self.indices[first:last], self.values[first:last], self.columns)

    def to(self, target: torch.device | torch.dtype) -> Csr:
        values = self.values.to(target)
        if values is self.values:
            return self
        return Csr(self.offsets.to(values.device), self.indices.to(values.device), values, self.columns)

    def summed(self) -> Csr:
        """Return the block with repeated entries added up, and each row in column order."""
        matrix = self.scipy.copy()
        matrix.sum_duplicates()
        return Csr.from_scipy(matrix).to(self.device)

    def entry_rows(self) -> torch.Tensor:
        """The row of each entry."""
        return torch.repeat_interleave(self.offsets.diff().long(), output_size=len(self.values))

    def entries_of(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the lengths of `rows`, and the places of their entries, row after row."""
        starts = self.offsets[rows].long()
        lengths = self.offsets[rows + 1] - starts
        jumps = torch.repeat_interleave(starts - (lengths.cumsum(0) - lengths), lengths)
        return lengths, jumps + torch.arange(len(jumps), device=self.device)

    def split(self, entries: int) -> Iterator[Csr]:
        """Cut between rows into blocks of about `entries` entries."""
        marks = torch.arange(0, len(self.values), entries, dtype=self.offsets.dtype, device=self.device)[1:]
        cuts = sorted({0, len(self), *torch.searchsorted(self.offsets, marks).tolist()})
        return (self[start:stop] for start, stop in itertools.pairwise(cuts))

    def to_dense(self) -> torch.Tensor:
        dense = self.values.new_zeros(self.shape)
        return dense.index_put_((self.entry_rows(), self.indices.long()), self.values, accumulate=True)

    def times(self, dense: torch.Tensor) -> torch.Tensor:
        """Return `self @ dense`."""
        if self.device.type == "cpu":
            if self._may_drift and self.offsets.diff().max() > LONGEST_SUM:
                return self.to(torch.float64).times(dense.double()).float()
            product = sparse_times(self.offsets, self.indices, self.values, self.columns, dense)
            return torch.from_numpy(self.scipy @ dense.numpy()) if product is None else product
        return self.times_in_torch(dense)

    def transposed_times(self, dense: torch.Tensor) -> torch.Tensor:
        """Return `self.T @ dense`."""
        if self.device.type == "cpu":
            if self._may_drift and _SAMPLED * self.indices[::_SAMPLED].bincount().max() > LONGEST_SUM:
                return self.to(torch.float64).transposed_times(dense.double()).float()
            product = sparse_times(
                self.offsets, self.indices, self.values, self.columns, dense, transposed=True
            )
            return torch.from_numpy(self.scipy.T @ dense.numpy()) if product is None else product
        return self.transposed_times_in_torch(dense)

    @property
    def _may_drift(self) -> bool:
        return self.dtype == torch.float32 and len(self.values) > LONGEST_SUM

    def times_in_torch(self, dense: torch.Tensor) -> torch.Tensor:
        if len(self.values) == 0 or dense.numel() == 0:
            return dense.new_zeros((len(self), dense.shape[1]))
        matrix, dense = self._for_cusparse, dense.contiguous()
        return torch.mv(matrix, dense[:, 0])[:, None] if dense.shape[1] == 1 else matrix @ dense

    def transposed_times_in_torch(self, dense: torch.Tensor) -> torch.Tensor:
        """Through a transpose that is kept. Atomic additions would be slower, and differ from run to run."""
        return self._transpose.times_in_torch(dense)

    @functools.cached_property
    def _transpose(self) -> Csr:
        rows = self.entry_rows().to(self.indices.dtype)
        return Csr.from_entries_by_sorting(self.indices, rows, self.values, (self.columns, len(self)))

    @functools.cached_property
    def _for_cusparse(self) -> torch.Tensor:
        """The block with no entry repeated and each row in column order, which is all that cuSPARSE takes."""
        places = self.entry_rows() * self.columns + self.indices
        block = self
        if (places[1:] <= places[:-1]).any():
            places, order = places.sort(stable=True)
            places, repeats = places.unique_consecutive(return_counts=True)
            values = torch.segment_reduce(self.values[order], "sum", lengths=repeats)
            rows, columns = (
                part.to(self.indices.dtype) for part in (places // self.columns, places % self.columns)
            )
            block = Csr.from_entries_by_sorting(rows, columns, values, self.shape)
        return torch.sparse_csr_tensor(
            block.offsets, block.indices, block.values, self.shape, check_invariants=False
        )
