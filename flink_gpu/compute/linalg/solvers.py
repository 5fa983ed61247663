"""Linear systems and least squares, in float64. A singular system is an error, even if it has solutions."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from flink_gpu.compute.linalg import block_math, products
from flink_gpu.compute.linalg.products import require_finite
from flink_gpu.compute.linalg.qr import r_factor
from flink_gpu.compute.linalg.row_matrix import RowMatrix, zip_rows
from flink_gpu.compute.linalg.sparse import Csr
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import NumericalError

Operator = Callable[[torch.Tensor], torch.Tensor]

# With the diagonal scaled to 1, a direction whose curvature is below this is in the null space.
_FLAT = 1e-14
_DEPENDENT = "The least-squares problem is singular: the matrix's columns are linearly dependent."
_USE_RIDGE = "Pass ridge= with a positive value, or drop the redundant columns."


def solve(
    rows: RowMatrix, targets: torch.Tensor, tolerance: float = 1e-10, max_iterations: int | None = None
) -> torch.Tensor:
    """Solve Ax = b for a symmetric positive definite A, until ‖Ax - b‖ ≤ tolerance ‖b‖ in each column."""
    noise = math.sqrt(torch.finfo(rows.dtype).eps)
    rows = rows.to(torch.float64).kept() if rows.sparse else rows.kept().to(torch.float64)
    positions = rows.layout.positions.to(rows.device)

    def times(vectors: torch.Tensor) -> torch.Tensor:
        product = torch.zeros_like(vectors)
        if parts := list(rows.each(lambda tile: block_math.times(tile, vectors))):
            product[positions] = torch.cat(parts)
        return rows.group.all_reduce(product)

    probes = _probes(rows.columns, 2, rows.device)
    images = require_finite(times(probes))
    skew = (probes[:, 0] * images[:, 1]).sum() - (probes[:, 1] * images[:, 0]).sum()
    advice = "Conjugate gradients need a symmetric positive definite matrix; use lstsq for any other."
    if skew.abs() > noise * torch.linalg.vector_norm(images):
        raise NumericalError(f"The matrix is not symmetric.\n{advice}")
    diagonal = _diagonal(rows)
    if (diagonal <= 0).any():
        row = int(diagonal.argmin())
        raise NumericalError(
            f"The matrix is singular or indefinite: its diagonal holds {float(diagonal[row]):g} in row "
            f"{row}.\n"
            f"{advice}"
        )
    flat = f"The matrix is singular or indefinite.\n{advice}"
    return _conjugate_gradients(
        rows.group, times, diagonal, targets.double(), tolerance, max_iterations, flat
    )


def lstsq(
    rows: RowMatrix,
    targets: RowMatrix,
    ridge: float = 0.0,
    tolerance: float = 1e-12,
    max_iterations: int | None = None,
) -> torch.Tensor:
    """Return the x that minimises ‖Ax - b‖² + ridge ‖x‖². `targets` is dense and laid out like `rows`.

    A dense A is factorised. A sparse one iterates until ‖Aᵀ(b - Ax) - ridge x‖ ≤ tolerance ‖Aᵀb‖.
    """
    if not rows.sparse:
        return _lstsq_by_qr(rows, targets, ridge)
    rows = rows.to(torch.float64).kept()
    diagonal = require_finite(products.column_sums(rows, squared=True)) + ridge
    if (diagonal == 0).any():
        raise NumericalError(
            f"The least-squares problem is singular: column {int(diagonal.argmin())} is all zeros.\n"
            f"{_USE_RIDGE}"
        )

    def normal_times(vectors: torch.Tensor) -> torch.Tensor:
        there_and_back = rows.total(lambda tile: tile.transposed_times(tile.times(vectors)), vectors.shape)
        return there_and_back + ridge * vectors

    projected = products.cross(rows, targets.to(torch.float64))
    flat = f"{_DEPENDENT}\n{_USE_RIDGE}"
    return _conjugate_gradients(
        rows.group, normal_times, diagonal, projected, tolerance, max_iterations, flat
    )


def _lstsq_by_qr(rows: RowMatrix, targets: RowMatrix, ridge: float) -> torch.Tensor:
    columns, width = rows.columns, rows.columns + targets.columns
    joined = replace(
        rows,
        columns=width,
        dtype=torch.promote_types(rows.dtype, targets.dtype),
        read=lambda: (torch.cat(pair, dim=1) for pair in zip_rows(rows, targets)),
    )
    # The R of [A b] holds the R of A, and Qᵀb beside it.
    r = r_factor(joined)
    if ridge:
        penalty = math.sqrt(ridge) * torch.eye(columns, width, dtype=r.dtype, device=r.device)
        r = torch.linalg.qr(torch.cat([r, penalty]), mode="r").R
    factor = r[:columns, :columns]
    lengths = torch.linalg.vector_norm(factor, dim=0)
    spectrum = torch.linalg.svdvals(factor / torch.where(lengths > 0, lengths, 1))
    # Columns that differ by no more than the input's own rounding are dependent, unless a ridge parts them.
    noise = max(0 if ridge else torch.finfo(rows.dtype).eps, _FLAT)
    if spectrum[-1] <= noise * spectrum[0]:
        raise NumericalError(f"{_DEPENDENT}\n{'Raise ridge.' if ridge else _USE_RIDGE}")
    return torch.linalg.solve_triangular(factor, r[:columns, columns:], upper=True)


def _diagonal(rows: RowMatrix) -> torch.Tensor:
    diagonal = rows.zeros(rows.columns)
    for positions, block in rows.positioned():
        positions = positions.to(rows.device)
        if isinstance(block, Csr):
            on_diagonal = positions[block.entry_rows()] == block.indices
            diagonal.index_add_(0, block.indices[on_diagonal], block.values[on_diagonal])
        else:
            diagonal[positions] = block.gather(1, positions[:, None])[:, 0]
    return rows.group.all_reduce(diagonal)


def _probes(size: int, count: int, device: torch.device) -> torch.Tensor:
    return torch.randn((size, count), generator=torch.Generator().manual_seed(0), dtype=torch.float64).to(
        device
    )


def _conjugate_gradients(
    group: Group,
    times: Operator,
    diagonal: torch.Tensor,
    targets: torch.Tensor,
    tolerance: float,
    max_iterations: int | None,
    flat_message: str,
) -> torch.Tensor:
    """Run Jacobi-preconditioned conjugate gradients on all columns at once.

    One more, random, column rides along. It has a part in any null space, so it exposes a singular matrix
    even where the caller's own system is consistent.
    """
    size = len(diagonal)
    limit = max_iterations or max(1000, 10 * size)
    diagonal = diagonal[:, None]
    require_finite(targets, "The right-hand side")
    targets = torch.cat([targets, _probes(size, 1, targets.device) * diagonal.sqrt()], dim=1)
    scales = torch.linalg.vector_norm(targets, dim=0)

    def unmet(residual: torch.Tensor) -> torch.Tensor:
        open_columns = torch.linalg.vector_norm(residual, dim=0) > tolerance * scales
        open_columns[-1] = (residual[:, -1:].square() / diagonal).sum() > 1e-8
        return open_columns

    solution, direction, residual = torch.zeros_like(targets), torch.zeros_like(targets), targets.clone()
    energy = torch.ones_like(scales)
    active = unmet(residual)
    best, stalls, steps = math.inf, 0, 0
    while steps < limit and stalls < 3:
        steps += 1
        preconditioned = residual / diagonal
        previous, energy = energy, (residual * preconditioned).sum(dim=0)
        direction = torch.where(active, preconditioned + direction * (energy / previous), 0)
        image = times(direction)
        curvature = (direction * image).sum(dim=0)
        is_flat = (active & ~(curvature > _FLAT * (direction.square() * diagonal).sum(dim=0))).any()
        step = torch.where(active, energy / curvature, 0)
        solution += step * direction
        residual -= step * image
        active = unmet(residual)
        flat, going = group.broadcast(torch.stack([is_flat, active.any()]).int()).tolist()
        if flat:
            raise NumericalError(flat_message)
        if going:
            continue
        # The updated residual drifts from the true one, so check that, and restart from it if need be.
        residual = targets - times(solution)
        residual[:, -1] = 0
        error = float(group.broadcast(_relative_error(residual, scales)))
        if error <= tolerance:
            return solution[:, :-1]
        best, stalls = min(best, error), stalls + (error > best / 2)
        active, direction, energy = unmet(residual), torch.zeros_like(direction), torch.ones_like(energy)
    error = float(_relative_error(targets - times(solution), scales))
    if error <= tolerance:
        cause = "the residual is small, but the matrix may be singular.\nRaise max_iterations."
    else:
        fix = (
            "Raise max_iterations or tolerance."
            if steps == limit
            else "Rounding allows no better; raise tolerance."
        )
        cause = f"the relative residual is {error:.1e}, and the tolerance {tolerance:.1e}.\n{fix}"
    raise NumericalError(f"Conjugate gradients did not converge in {steps} iterations: {cause}")


def _relative_error(residual: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The largest relative residual among the caller's columns."""
    errors = torch.linalg.vector_norm(residual, dim=0) / torch.where(scales > 0, scales, 1)
    return errors[:-1].amax(dim=0, keepdim=True)
