"""Truncated SVD and PCA, from the leading eigenvectors of AᵀA.

A narrow dense matrix forms AᵀA in one pass. Any other runs a randomised block Krylov iteration, which
only multiplies by A and Aᵀ. Singular values too small to survive the squaring are then taken from a QR of
A times the vectors.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from flink_gpu.compute.linalg import blocks, products
from flink_gpu.compute.linalg.blocks import Block
from flink_gpu.compute.linalg.exchange import agree
from flink_gpu.compute.linalg.expression import check_rank
from flink_gpu.compute.linalg.products import require_finite
from flink_gpu.compute.linalg.qr import qr
from flink_gpu.compute.linalg.rows import Rows
from flink_gpu.errors import NumericalError, UsageError
from flink_gpu.kernels.matmul import matmul

_OVERSAMPLING = 10
_BASIS_BLOCKS = 5
# Up to this many columns, one pass for AᵀA costs less than the iteration's many thin ones.
GRAM_COLUMNS = 1024
_TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-8}
# Eigenvalues below this share of the largest have lost too many digits.
_TRUSTED_SHARES = {torch.float32: 1e-4, torch.float64: 1e-6}


@dataclass(frozen=True, kw_only=True)
class Iteration:
    """Stop when each residual ‖AᵀAv - s²v‖ is at most `tolerance` times s²."""

    tolerance: float | None = None
    max_iterations: int = 300
    seed: int = 0


@dataclass(frozen=True)
class Decomposition:
    """`u` is None where `A @ vt.T / s` gives it accurately."""

    u: Rows | None
    s: torch.Tensor
    vt: torch.Tensor


@dataclass(frozen=True)
class Components:
    """`total_squares` is the squared Frobenius norm of the centred matrix."""

    mean: torch.Tensor
    s: torch.Tensor
    vt: torch.Tensor
    total_squares: float


def svd(rows: Rows, k: int, iteration: Iteration) -> Decomposition:
    """Return the k largest singular values and their vectors. Each row of vt has its largest value positive."""
    check_rank(rows.shape, k)
    if _is_narrow(rows):
        return _decompose(_Operator(rows), k, products.gram(rows), iteration)
    return _decompose(_Operator(rows.kept()), k, None, iteration)


def pca(rows: Rows, k: int, iteration: Iteration) -> Components:
    """Return the SVD of the matrix less its column means, which is never stored."""
    check_rank(rows.shape, k)
    if rows.shape[0] < 2:
        raise UsageError("pca needs at least two rows.")
    rows = (rows.to(torch.float64) if rows.sparse else rows).kept()
    if _is_narrow(rows):
        moments = products.moments(rows)
        mean, squares = moments.mean, moments.scatter.trace()
        found = _decompose(_Operator(rows, mean), k, moments.scatter, iteration)
    else:
        mean = require_finite(products.column_sums(rows)) / rows.shape[0]
        operator = _Operator(rows, mean)
        squares = operator.total_squares()
        found = _decompose(operator, k, None, iteration)
    return Components(mean, found.s, found.vt, max(0.0, float(squares)))


def _is_narrow(rows: Rows) -> bool:
    return not rows.sparse and rows.columns <= GRAM_COLUMNS


class _Operator:
    """A matrix less a mean row. Dense tiles are centred as they pass; sparse ones, through their products."""

    def __init__(self, rows: Rows, mean: torch.Tensor | None = None) -> None:
        self.rows = rows
        self._shift = None if mean is None or rows.sparse else mean.to(rows.dtype)
        # What the shift leaves: the whole mean of a sparse matrix, the rounding of a dense one's.
        self._rest = mean if mean is None or self._shift is None else mean - self._shift

    def _shifted(self, tile: Block) -> Block:
        return tile if self._shift is None else blocks.dense(tile) - self._shift

    def _projector(self, vectors: torch.Tensor) -> Callable[[Block], torch.Tensor]:
        narrow = vectors.to(self.rows.dtype).contiguous()
        if self._rest is None:
            return lambda tile: blocks.times(tile, narrow)
        offset = matmul(self._rest[None], vectors).to(self.rows.dtype)
        return lambda tile: blocks.times(tile, narrow).sub_(offset)

    def times(self, vectors: torch.Tensor) -> Rows:
        project = self._projector(vectors)
        return self.rows.map(
            lambda tile: project(self._shifted(tile)), columns=vectors.shape[1], sparse=False
        )

    def gram_times(self, vectors: torch.Tensor) -> torch.Tensor:
        project = self._projector(vectors)

        def there_and_back(tile: Block) -> torch.Tensor:
            tile = self._shifted(tile)
            # Centred projections sum to zero, so the way back needs no centring.
            return blocks.transposed_times(tile, project(tile))

        width = vectors.shape[1]
        return require_finite(self.rows.total(there_and_back, (self.rows.columns, width), width))

    def total_squares(self) -> torch.Tensor:
        assert self._rest is not None
        rows = self.rows
        squares = rows.total(lambda tile: blocks.sums(self._shifted(tile), 0, squared=True), (rows.columns,))
        return squares.sum() - rows.shape[0] * self._rest.square().sum()


def _decompose(operator: _Operator, k: int, gram: torch.Tensor | None, iteration: Iteration) -> Decomposition:
    rows = operator.rows
    width = min(k + _OVERSAMPLING, *rows.shape)
    if gram is None:
        values, vectors = _krylov(operator, k, width, iteration)
    else:
        values, vectors = _leading(require_finite(gram), width)
    if agree(rows.group, values[k - 1] > _TRUSTED_SHARES[rows.dtype] * values[0]):
        return Decomposition(None, values[:k].sqrt(), (vectors * _signs(vectors))[:, :k].T)

    # The vectors are now graded, so these products err in proportion to each one's own singular value.
    for _ in range(2):
        vectors = torch.linalg.qr(operator.gram_times(rows.group.broadcast(vectors.contiguous()))).Q
    vectors = rows.group.broadcast(vectors.contiguous())
    q, r = qr(operator.times(vectors))
    left, s, right = torch.linalg.svd(r)
    vectors = matmul(vectors, right.T[:, :k])
    signs = _signs(vectors)
    turn = rows.group.broadcast((left[:, :k] * signs).to(rows.dtype).contiguous())
    return Decomposition(q.map(lambda tile: matmul(tile, turn), columns=k), s[:k], (vectors * signs).T)


def _leading(symmetric: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    values, vectors = torch.linalg.eigh(symmetric)
    return values.flip(0)[:count], vectors.flip(1)[:, :count]


def _signs(vectors: torch.Tensor) -> torch.Tensor:
    # The first of the nearly largest values decides, so that rounding cannot break a tie either way.
    sizes = vectors.abs()
    deciding = (sizes >= 0.999 * sizes.amax(dim=0)).to(torch.uint8).argmax(dim=0, keepdim=True)
    return vectors.gather(0, deciding).sign()


def _krylov(
    operator: _Operator, k: int, width: int, iteration: Iteration
) -> tuple[torch.Tensor, torch.Tensor]:
    """Grow a basis by the residuals of its best vectors, and cut it back to those when it is full."""
    rows = operator.rows
    tolerance = iteration.tolerance or _TOLERANCES[rows.dtype]
    noise = 100 * torch.finfo(rows.dtype).eps
    generator = torch.Generator().manual_seed(iteration.seed)
    directions = torch.randn((rows.columns, width), generator=generator, dtype=torch.float64).to(rows.device)
    basis = images = rows.zeros(rows.columns, 0)
    for _ in range(iteration.max_iterations):
        directions = rows.group.broadcast(_extension(basis, directions).contiguous())
        basis = torch.cat([basis, directions], dim=1)
        images = torch.cat([images, operator.gram_times(directions)], dim=1)
        projected = matmul(basis.T, images)
        values, turn = _leading((projected + projected.T) / 2, 2 * width)
        vectors, vector_images = matmul(basis, turn), matmul(images, turn)
        directions = (vector_images - vectors * values)[:, :width]
        excess = torch.linalg.vector_norm(directions, dim=0) - noise * values[0].abs()
        if (
            agree(rows.group, (excess <= tolerance * values[:width].abs())[:k].all())
            or basis.shape[1] == rows.columns
        ):
            return values[:width], vectors[:, :width]
        if basis.shape[1] >= _BASIS_BLOCKS * width:
            basis, images = vectors, vector_images
    raise NumericalError(
        f"The singular vectors did not converge in {iteration.max_iterations} iterations: the largest relative "
        f"residual is {float((excess[:k] / values[:k]).max()):.1e}, and the tolerance {tolerance:.1e}.\n"
        "Raise max_iterations or tolerance."
    )


def _extension(basis: torch.Tensor, directions: torch.Tensor) -> torch.Tensor:
    """Return orthonormal columns, orthogonal to `basis`, that with it span `directions`."""
    directions = directions[:, : len(basis) - basis.shape[1]]
    for _ in range(2):
        directions, r = torch.linalg.qr(directions - matmul(basis, matmul(basis.T, directions)))
    if r.diagonal().abs().min() > 0.5:
        return directions
    # Some direction lay inside the basis; only a QR of both is sure to replace it.
    return torch.linalg.qr(torch.cat([basis, directions], dim=1)).Q[:, basis.shape[1] :]
