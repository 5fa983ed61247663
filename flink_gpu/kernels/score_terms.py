"""What turns a dot product into a score of knn or k-means, and how far rounding may move it.

The torch, C and Triton versions of each kernel take the same terms.
Shapes: N rows, K centres, D values in a vector.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

GROUP = 16
"""The rows that share a bound of knn on a GPU, and the most on the CPU."""
# What three TF32 products of split factors lose beside float32, relative to the vectors' lengths.
_SPLIT_PRODUCT_ERROR = 2.0**-19


def rounding_error(width: int, dtype: torch.dtype) -> float:
    """Bound the error of a dot product of this type, on either route, relative to the vectors' lengths."""
    return (width + 8) * torch.finfo(dtype).eps + (dtype == torch.float32) * _SPLIT_PRODUCT_ERROR


@dataclass(frozen=True)
class Terms:
    """What a metric makes of each row. A bias of -inf rules the row out, whatever it holds.

    Rows are measured from `center`, if there is one. `norms` are their lengths after that and scaling.
    """

    norms_N: torch.Tensor
    scales_N: torch.Tensor | None
    biases_N: torch.Tensor | None
    center_D: torch.Tensor | None
    rules_out: bool

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.norms_N, self.scales_N, self.biases_N) if part is not None)

    def of(self, rows: slice) -> Terms:
        scales_N, biases_N = (None if part is None else part[rows] for part in (self.scales_N, self.biases_N))
        return Terms(self.norms_N[rows], scales_N, biases_N, self.center_D, self.rules_out)


class Scoring(NamedTuple):
    """A centre's score is `(row - origin) . weights + bias`: its squared distance, less the row's own part.

    No centre further than `2 |row| + |best centre|` from the origin can beat the best. With `reach` the
    lesser of that and `longest`, rounding moves two scores apart by at most
    `error * reach * (2 |row| + reach) + least_slack`.
    """

    origin_D: torch.Tensor
    weights_KD: torch.Tensor
    biases_K: torch.Tensor
    lengths_K: torch.Tensor
    longest: float
    error: float
    least_slack: float
    is_shifted: bool

    @staticmethod
    def of(centers_KD: torch.Tensor, dtype: torch.dtype) -> Scoring:
        # The median, since one far centre would draw a mean away from all the others.
        origin_D = centers_KD.median(dim=0).values.to(dtype)
        offsets_KD = centers_KD - origin_D
        lengths_K = torch.linalg.vector_norm(offsets_KD, dim=1)
        # A shift costs the CPU a pass, so it is only made for rows that lie far from zero.
        is_shifted = centers_KD.is_cuda or bool(origin_D.double().norm() > 16 * lengths_K.median())
        if not is_shifted:
            origin_D, offsets_KD = torch.zeros_like(origin_D), centers_KD
            lengths_K = torch.linalg.vector_norm(offsets_KD, dim=1)
        width, limits = centers_KD.shape[1], torch.finfo(dtype)
        return Scoring(
            origin_D,
            weights_KD=(-2 * offsets_KD).to(dtype),
            biases_K=lengths_K.square().to(dtype),
            lengths_K=lengths_K.to(dtype),
            longest=float(lengths_K.max().to(dtype)),
            error=2 * rounding_error(width, dtype),
            least_slack=4 * (width + 1) * limits.tiny,
            is_shifted=is_shifted,
        )
