"""Dividing a range of rows evenly, so that every process finds the same parts without asking another."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from copy import copy
from typing import Self


def share_bounds(count: int, share: int, shares: int) -> tuple[int, int]:
    """Where one of `shares` parts of `count` things starts and stops."""
    return count * share // shares, count * (share + 1) // shares


def even_bounds(count: int, shares: int) -> list[int]:
    """Share s takes `bounds[s]` up to `bounds[s + 1]`."""
    return [share_bounds(count, share, shares)[0] for share in range(shares + 1)]


class RowRange:
    """Some rows of a table that is stored in blocks. `starts` are the blocks' first rows, then its end."""

    def __init__(self, starts: Sequence[int]) -> None:
        self._starts, self.total_rows = starts, starts[-1]
        self.start, self.stop = 0, self.total_rows

    def slice(self, start: int, stop: int) -> Self:
        """Another range, in the whole table's row numbers."""
        assert 0 <= start <= stop <= self.total_rows
        other = copy(self)
        other.start, other.stop = start, stop
        return other

    def share(self, share: int, shares: int) -> Self:
        return self.slice(*share_bounds(self.total_rows, share, shares))

    def _spans(self) -> Iterator[tuple[int, int, int]]:
        """The number of each block in the range, and where the range starts and stops within it."""
        row = self.start
        while row < self.stop:
            index = bisect_right(self._starts, row) - 1
            first, stop = self._starts[index], min(self._starts[index + 1], self.stop)
            yield index, row - first, stop - first
            row = stop
