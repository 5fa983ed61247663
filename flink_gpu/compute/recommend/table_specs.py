"""The description of one embedding table."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from flink_gpu import checks
from flink_gpu.compute.recommend.config import MOST_WIDTH
from flink_gpu.compute.recommend.specs import POOLINGS


@dataclass(frozen=True)
class EmbeddingTable:
    """`rows` vectors of `dim` values.

    Args:
        pooling: For a list of ids a row, how their vectors become one: "sum", "mean" (divided by the sum of
            the weights' magnitudes) or "sqrtn" (by their Euclidean norm). Unset, each row has one id.
        input: The name of its ids in a batch, where several tables share them. Unset, the table's own name.
        init_scale: The standard deviation of the first vectors.
        shares: The name of a table of the same size, whose rows this one reads and trains in place of its
            own.
    """

    rows: int
    dim: int
    _: KW_ONLY
    pooling: str | None = None
    input: str | None = None
    init_scale: float = 0.01
    shares: str | None = None

    def __post_init__(self) -> None:
        checked = {
            "rows": checks.check_count(self.rows, "rows", 1, 2**31 - 1),
            "dim": checks.check_count(self.dim, "dim", 1, MOST_WIDTH),
            "pooling": None
            if self.pooling is None
            else checks.check_choice(self.pooling, "pooling", POOLINGS),
            "input": None if self.input is None else checks.check_text(self.input, "input"),
            "shares": None if self.shares is None else checks.check_text(self.shares, "shares"),
            "init_scale": checks.check_number(self.init_scale, "init_scale"),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
