"""Dividing a range of rows evenly, so that every process finds the same parts without asking another."""


def share_bounds(count: int, share: int, shares: int) -> tuple[int, int]:
    """Where one of `shares` parts of `count` things starts and stops."""
    return count * share // shares, count * (share + 1) // shares


def even_bounds(count: int, shares: int) -> list[int]:
    """Share s takes `bounds[s]` up to `bounds[s + 1]`."""
    return [share_bounds(count, share, shares)[0] for share in range(shares + 1)]
