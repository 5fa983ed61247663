"""Truncated SVD and PCA, from the leading eigenvectors of AᵀA.

A narrow dense matrix forms AᵀA in one pass. Any other runs a randomised block Krylov iteration, which
only multiplies by A and Aᵀ. Singular values too small to survive the squaring are taken from QR
factors instead.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from flink_gpu.compute.linalg import block_math, products
from flink_gpu.compute.linalg.block_math import Tile
from flink_gpu.compute.linalg.exchange import agree
from flink_gpu.compute.linalg.expression import check_rank
from flink_gpu.compute.linalg.products import require_finite
from flink_gpu.compute.linalg.qr import qr, r_factor
from flink_gpu.compute.linalg.row_matrix import RowMatrix
from flink_gpu.errors import NumericalError, UsageError
from flink_gpu.kernels.matmul import matmul

_OVERSAMPLING = 10
_BASIS_BLOCKS = 5
# Rounding's share of the largest value, in units of the type's epsilon.
_NOISE = 100
# Up to this many columns, one pass for AᵀA costs less than the iteration's many thin ones.
GRAM_COLUMNS = 1024
_TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-8}
# Eigenvalues below this share of the largest have lost too many digits.
_TRUSTED_SHARES = {torch.float32: 1e-4, torch.float64: 1e-6}
# Beyond these sums of squares, float32's products overflow or vanish.
_FLOAT32_SQUARES = (1e-20, 1e36)


@dataclass(frozen=True, kw_only=True)
class Iteration:
    """Stop when each residual ‖AᵀAv - s²v‖ is at most `tolerance` times s². 0 is the type's default."""

    tolerance: float = 0.0
    max_iterations: int = 300
    seed: int = 0


@dataclass(frozen=True)
class Decomposition:
    """`u` is None where `A @ vt.T / s` gives it accurately."""

    u: RowMatrix | None
    s: torch.Tensor
    vt: torch.Tensor


@dataclass(frozen=True)
class Components:
    """`total_squares` is the squared Frobenius norm of the centred matrix."""

    mean: torch.Tensor
    s: torch.Tensor
    vt: torch.Tensor
    total_squares: float


def svd(rows: RowMatrix, k: int, iteration: Iteration) -> Decomposition:
    """Return the k largest singular values and their vectors. A row of vt has its largest value positive."""
    check_rank(rows.shape, k)
    operator = _Operator(rows if _is_narrow(rows) else rows.kept())
    gram = products.gram(rows) if _is_narrow(rows) else None
    squares = products.column_sums(operator.rows, squared=True) if gram is None else gram.diagonal()
    if _needs_float64(rows, squares.sum()):
        found = svd(rows.to(torch.float64), k, iteration)
        return replace(found, u=found.u and found.u.to(rows.dtype))
    s, vectors = _spectrum(operator, k, gram, iteration)
    if _is_trusted(rows, s.square()):
        return Decomposition(None, s, vectors.T)
    # Dividing by such small values would magnify rounding. Q is the unit form of orthogonal columns.
    u, _ = qr(operator.in_float64().times(rows.group.broadcast(vectors.contiguous())))
    return Decomposition(u.to(rows.dtype), s, vectors.T)


def pca(rows: RowMatrix, k: int, iteration: Iteration) -> Components:
    """Return the SVD of the matrix less its column means, which is never stored."""
    check_rank(rows.shape, k)
    if rows.shape[0] < 2:
        raise UsageError("pca needs at least two rows.")
    rows = (rows.to(torch.float64) if rows.sparse else rows).kept()
    if _is_narrow(rows):
        moments = products.moments(rows)
        mean, squares, scatter = moments.mean, moments.scatter.trace(), moments.scatter
    else:
        mean = require_finite(products.column_sums(rows)) / rows.shape[0]
        squares, scatter = _Operator(rows, mean).total_squares(), None
    # Components that are small beside the first would also show the rounding of the mean.
    if _needs_float64(rows, squares) or (
        rows.dtype == torch.float32 and scatter is not None and not _is_trusted(rows, _leading(scatter, k)[0])
    ):
        return pca(rows.to(torch.float64), k, iteration)
    s, vectors = _spectrum(_Operator(rows, mean), k, scatter, iteration)
    return Components(mean, s, vectors.T, max(0.0, float(squares)))


def _needs_float64(rows: RowMatrix, squares: torch.Tensor) -> bool:
    least, most = _FLOAT32_SQUARES
    return rows.dtype == torch.float32 and not agree(rows.group, least < float(squares) < most)


def _is_narrow(rows: RowMatrix) -> bool:
    return not rows.sparse and rows.columns <= GRAM_COLUMNS


class _Operator:
    """A matrix less a mean row. Dense tiles are centred as they pass; sparse ones, through their products."""

    def __init__(self, rows: RowMatrix, mean: torch.Tensor | None = None) -> None:
        self.rows, self._mean = rows, mean
        self._shift = None if mean is None or rows.sparse else mean.to(rows.dtype)
        # What the shift leaves: the whole mean of a sparse matrix, the rounding of a dense one's.
        self._rest = mean if mean is None or self._shift is None else mean - self._shift

    def in_float64(self) -> _Operator:
        return _Operator(self.rows.to(torch.float64), self._mean)

    def centered(self) -> RowMatrix:
        """The operator itself, for a dense float64 matrix."""
        return self.rows.map(self._shifted)

    def _shifted(self, tile: Tile) -> Tile:
        return tile if self._shift is None else block_math.dense(tile) - self._shift

    def _projector(self, vectors: torch.Tensor) -> Callable[[Tile], torch.Tensor]:
        narrow = vectors.to(self.rows.dtype).contiguous()
        if self._rest is None:
            return lambda tile: block_math.times(tile, narrow)
        offset = matmul(self._rest[None], vectors).to(self.rows.dtype)
        return lambda tile: block_math.times(tile, narrow).sub_(offset)

    def times(self, vectors: torch.Tensor) -> RowMatrix:
        project = self._projector(vectors)
        return self.rows.map(
            lambda tile: project(self._shifted(tile)), columns=vectors.shape[1], sparse=False
        )

    def gram_times(self, vectors: torch.Tensor) -> torch.Tensor:
        project = self._projector(vectors)

        def there_and_back(tile: Tile) -> torch.Tensor:
            tile = self._shifted(tile)
            # Centred projections sum to zero, so the way back needs no centring.
            return block_math.transposed_times(tile, project(tile))

        width = vectors.shape[1]
        return require_finite(self.rows.total(there_and_back, (self.rows.columns, width), width))

    def total_squares(self) -> torch.Tensor:
        assert self._rest is not None
        rows = self.rows
        squares = rows.total(
            lambda tile: block_math.sums(self._shifted(tile), 0, squared=True), (rows.columns,)
        )
        return squares.sum() - rows.shape[0] * self._rest.square().sum()


def _is_trusted(rows: RowMatrix, eigenvalues: torch.Tensor) -> bool:
    return agree(rows.group, eigenvalues[-1] > _TRUSTED_SHARES[rows.dtype] * eigenvalues[0])


def _spectrum(
    operator: _Operator, k: int, gram: torch.Tensor | None, iteration: Iteration
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the k largest singular values, and their right vectors as columns."""
    rows = operator.rows
    iteration = replace(iteration, tolerance=iteration.tolerance or _TOLERANCES[rows.dtype])
    width = min(k + _OVERSAMPLING, *rows.shape)
    values, vectors = (
        _krylov(operator, k, width, iteration) if gram is None else _leading(require_finite(gram), k)
    )
    if _is_trusted(rows, values[:k]):
        s = values.sqrt()
    elif gram is not None:
        _, s, vt = torch.linalg.svd(r_factor(operator.in_float64().centered()))
        vectors = vt.T
    elif rows.dtype == torch.float32:
        return _spectrum(operator.in_float64(), k, None, iteration)
    else:
        s, vectors = _refine(operator, k, vectors, iteration)
    return s[:k], (vectors * _signs(vectors))[:, :k]


def _refine(
    operator: _Operator, k: int, vectors: torch.Tensor, iteration: Iteration
) -> tuple[torch.Tensor, torch.Tensor]:
    """Subspace iteration that never squares: each vector errs in proportion to its own singular value."""
    group, previous = operator.rows.group, operator.rows.zeros(k)
    for _ in range(iteration.max_iterations):
        vectors = group.broadcast(vectors.contiguous())
        _, s, turn = torch.linalg.svd(r_factor(operator.times(vectors)))
        vectors = group.broadcast(matmul(vectors, turn.T))
        allowed = iteration.tolerance * s[:k] + _NOISE * torch.finfo(s.dtype).eps * s[0]
        if agree(group, ((s[:k] - previous).abs() <= allowed).all()):
            return s, vectors
        previous, vectors = s[:k], torch.linalg.qr(operator.gram_times(vectors)).Q
    raise NumericalError(
        f"The smallest of the {k} singular values did not converge in {iteration.max_iterations} "
        "iterations.\n"
        "Lower k, or raise max_iterations or tolerance."
    )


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
    """Grow a basis by the residuals of its unconverged vectors, and cut it back when it is full."""
    rows = operator.rows
    tolerance = iteration.tolerance
    noise = _NOISE * torch.finfo(rows.dtype).eps
    generator = torch.Generator().manual_seed(iteration.seed)
    directions = torch.randn((rows.columns, width), generator=generator, dtype=torch.float64).to(rows.device)
    # Held as rows, so that the part in use is contiguous and growing it copies nothing.
    basis, images = rows.zeros(2, min((_BASIS_BLOCKS + 1) * width, rows.columns), rows.columns)
    projected, used = rows.zeros(len(basis), len(basis)), 0
    for _ in range(iteration.max_iterations):
        directions = rows.group.broadcast(_extension(basis[:used].T, directions).contiguous())
        new = slice(used, used + directions.shape[1])
        basis[new], images[new], used = directions.T, operator.gram_times(directions).T, new.stop
        projected[new, :used] = matmul(images[new], basis[:used].T)  # eigh reads the lower triangle.
        values, turn = _leading(projected[:used, :used], 2 * width)
        best = turn[:, : k + 1].T
        residuals = matmul(best, images[:used]) - matmul(best * values[: k + 1, None], basis[:used])
        excess = torch.linalg.vector_norm(residuals, dim=1) - noise * values[0].abs()
        unmet = rows.group.broadcast((excess > tolerance * values[: k + 1].abs()).int()).bool()
        if not unmet[:k].any() or used == rows.columns:
            return values[:width], matmul(basis[:used].T, turn[:, :width])
        directions = residuals[unmet].T
        if used >= _BASIS_BLOCKS * width:
            kept = len(values)
            basis[:kept], images[:kept] = matmul(turn.T, basis[:used]), matmul(turn.T, images[:used])
            projected[:kept, :kept], used = values.diag(), kept
    raise NumericalError(
        f"The singular vectors did not converge in {iteration.max_iterations} iterations: the largest "
        f"relative residual is {float((excess[:k] / values[:k]).max()):.1e}, and the tolerance "
        f"{tolerance:.1e}.\n"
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
