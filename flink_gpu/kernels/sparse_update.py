"""Optimizers that update only the rows of a table that a step touched.

On a GPU the update is native/sparse_update.cu, and on a CPU it is native/sparse_update.c. The torch
code here is their reference and fallback. No path waits for the GPU, so a CUDA graph can capture a step.

Shapes: M listed positions, U rows to update, D columns.
"""

from __future__ import annotations

import functools
import logging
import math
from typing import NamedTuple, Protocol

import numpy as np
import torch

from flink_gpu.checks import check_choice
from flink_gpu.kernels import host, nvrtc
from flink_gpu.runtime import memory

RULES = ("adagrad", "rowwise_adagrad", "adam", "sgd")
_BETAS = (0.9, 0.999)
_WARP = 32
_HUGE_BYTES = 4 << 20
_LINE_VALUES = 16

_log = logging.getLogger(__name__)


class Launcher(Protocol):
    def launch(self, kernel: str, threads: int, *arguments: nvrtc.Argument) -> None: ...


class Merged(NamedTuple):
    ids_U: torch.Tensor
    gradients_UD: torch.Tensor
    owns_U1: torch.Tensor | None = None
    """Where ids still repeat, the one position of each id that moves its row."""


class SparseOptimizer:
    """Updates a contiguous float32 `table` in place.

    The rules match torch.optim's Adagrad, SparseAdam and SGD. Row-wise Adagrad keeps one accumulator a
    row, the running sum of its mean squared gradient. `state` holds every tensor that a checkpoint
    needs; restore it with `copy_`. `fallback` says why a native update is missing, or is None.
    """

    def __init__(
        self,
        table: torch.Tensor,
        rule: str = "adagrad",
        learning_rate: float = 0.1,
        *,
        epsilon: float | None = None,
        native: bool = True,
    ) -> None:
        rule = check_choice(rule, "optimizer", RULES)
        assert table.dim() == 2 and table.dtype == torch.float32 and table.is_contiguous()
        self.table = table
        self.rule = rule
        self.learning_rate = float(learning_rate)
        self.epsilon = float(epsilon if epsilon is not None else 1e-8 if rule == "adam" else 1e-10)
        self.state: dict[str, torch.Tensor] = {}
        if rule != "sgd":
            width = 1 if rule == "rowwise_adagrad" else table.shape[1]
            self.state["squares"] = zeros(len(table), width, table.device)
        if rule == "adam":
            self.state["means"] = zeros(len(table), table.shape[1], table.device)
            self.state["steps"] = table.new_zeros((), dtype=torch.int64)
        self._owners = zeros(len(table), 1, table.device).view(torch.int32)[:, 0]
        self._kernels: Launcher | None = None
        self._host_kernels: host.HostModule | None = None
        self.fallback: str | None = None
        if native and table.is_cuda:
            self._kernels, self.fallback = _checked_kernels(table.device)
        elif native and table.is_cpu:
            self._host_kernels, self.fallback = host.load("sparse_update.c")

    @torch.no_grad()
    def step(self, ids_M: torch.Tensor, gradients_MD: torch.Tensor) -> None:
        """Apply one step. The gradients of a repeated id are summed first; `gradients_MD` may be overwritten.

        `ids_M` is int64, and every id must be a row of the table.
        """
        if self._kernels is not None:
            self.step_natively(self._kernels, ids_M, gradients_MD)
        elif self._host_kernels is not None:
            self._step_on_host(self._host_kernels, ids_M, gradients_MD)
        elif gradients_MD.numel():
            self._apply(*self._merge(ids_M, gradients_MD))

    def step_natively(self, kernels: Launcher, ids_M: torch.Tensor, gradients_MD: torch.Tensor) -> None:
        """`step`, through the given build of native/sparse_update.cu."""
        count, width = len(ids_M), self.table.shape[1]
        assert ids_M.dtype == torch.int64 and gradients_MD.dtype == torch.float32
        assert gradients_MD.shape == (count, width)
        if not gradients_MD.numel():
            return
        listed = (ids_M.contiguous(), self._owners, count, width, gradients_MD.contiguous())
        rule_arguments: list[nvrtc.Argument] = [self.table, self.learning_rate]
        if self.rule != "sgd":
            rule_arguments += [self.epsilon, self.state["squares"]]
        if self.rule == "adam":
            rule_arguments += [self.state["means"], self.state["steps"].add_(1), *_BETAS]
        kernels.launch("elect_owners", count, *listed[:3])
        kernels.launch("merge_gradients", count * _WARP, *listed)
        kernels.launch(f"apply_{self.rule}", count * _WARP, *listed, *rule_arguments)

    def _step_on_host(
        self, kernels: host.HostModule, ids_M: torch.Tensor, gradients_MD: torch.Tensor
    ) -> None:
        count, (rows, width) = len(ids_M), self.table.shape
        assert ids_M.dtype == torch.int64 and gradients_MD.dtype == torch.float32
        assert gradients_MD.shape == (count, width) and ids_M.is_cpu and gradients_MD.is_cpu
        if not count:
            return
        rate = self.learning_rate
        if self.rule == "adam":
            steps = int(self.state["steps"]) + 1
            rate *= math.sqrt(1 - _BETAS[1] ** steps) / (1 - _BETAS[0] ** steps)
        listed = (ids_M.contiguous(), count, rows, width, gradients_MD.contiguous())
        scratch = (self._owners, self._owners.new_empty(2 * count))
        tables = (self.table, self.state.get("squares", self.table), self.state.get("means", self.table))
        if kernels.call(
            "apply", *listed, *scratch, RULES.index(self.rule), *tables, rate, self.epsilon, *_BETAS
        ):
            raise IndexError(f"An id is not one of the table's {rows} rows.")
        if self.rule == "adam":
            self.state["steps"] += 1

    def _merge(self, ids_M: torch.Tensor, gradients_MD: torch.Tensor) -> Merged:
        if ids_M.is_cuda:
            return merge_in_fixed_shape(ids_M, gradients_MD, self._owners)
        sorted_M, order_M = ids_M.sort(stable=True)
        ids_U, counts_U = sorted_M.unique_consecutive(return_counts=True)
        starts_U = counts_U.cumsum(0) - counts_U
        return Merged(ids_U, torch.nn.functional.embedding_bag(order_M, gradients_MD, starts_U, mode="sum"))

    def _apply(self, ids_U: torch.Tensor, gradients_UD: torch.Tensor, owns_U1: torch.Tensor | None) -> None:
        direction_UD = gradients_UD
        if self.rule != "sgd":
            squares_UD = self.state["squares"].index_select(0, ids_U)
            if self.rule == "adagrad":
                squares_UD.addcmul_(gradients_UD, gradients_UD)
            elif self.rule == "rowwise_adagrad":
                squares_UD += gradients_UD.square().mean(1, keepdim=True)
            else:
                squares_UD.mul_(_BETAS[1]).addcmul_(gradients_UD, gradients_UD, value=1 - _BETAS[1])
                direction_UD = self._adam_direction(ids_U, gradients_UD)
            self.state["squares"].index_copy_(0, ids_U, squares_UD)
            direction_UD /= squares_UD.sqrt_().add_(self.epsilon)
        if owns_U1 is not None:
            direction_UD *= owns_U1
        self.table.index_add_(0, ids_U, direction_UD, alpha=-self.learning_rate)

    def _adam_direction(self, ids_U: torch.Tensor, gradients_UD: torch.Tensor) -> torch.Tensor:
        beta1, beta2 = _BETAS
        means_UD = self.state["means"].index_select(0, ids_U).lerp_(gradients_UD, 1 - beta1)
        self.state["means"].index_copy_(0, ids_U, means_UD)
        steps = self.state["steps"].add_(1).double()
        return means_UD.mul_(
            (1 - (steps * math.log(beta2)).exp()).sqrt() / (1 - (steps * math.log(beta1)).exp())
        )


def zeros(rows: int, width: int, device: torch.device) -> torch.Tensor:
    return empty(rows, width, device).zero_()


def empty(rows: int, width: int, device: torch.device) -> torch.Tensor:
    """A float32 matrix. On a CPU, NumPy asks for huge pages, which spare page faults and TLB misses."""
    if device.type != "cpu" or 4 * rows * width < _HUGE_BYTES:
        return torch.empty(rows, width, dtype=torch.float32, device=device)
    values = np.empty(rows * width + _LINE_VALUES, np.float32)
    start = -values.ctypes.data // 4 % _LINE_VALUES
    return torch.from_numpy(values[start : start + rows * width].reshape(rows, width))


def take_rows(table: torch.Tensor, ids_M: torch.Tensor) -> torch.Tensor:
    """`table[ids_M]`, without autograd."""
    if (kernels := _row_kernels(table, ids_M)) is None:
        return table.index_select(0, ids_M)
    rows_MD = empty(len(ids_M), table.shape[1], table.device)
    if kernels.call("take_rows", ids_M.contiguous(), len(ids_M), *table.shape, table.contiguous(), rows_MD):
        raise IndexError(f"An id is not one of {len(table)} rows.")
    return rows_MD


def sum_rows(values_MD: torch.Tensor, ids_M: torch.Tensor, rows: int) -> torch.Tensor:
    """A new matrix of `rows` rows, each the sum of the values with its id."""
    assert len(ids_M) == len(values_MD)
    sums = values_MD.new_zeros(rows, values_MD.shape[1])
    if (kernels := _row_kernels(sums, ids_M)) is None:
        return sums.index_add_(0, ids_M, values_MD)
    if kernels.call("sum_rows", ids_M.contiguous(), len(ids_M), *sums.shape, values_MD.contiguous(), sums):
        raise IndexError(f"An id is not one of {rows} rows.")
    return sums


def _row_kernels(table: torch.Tensor, ids_M: torch.Tensor) -> host.HostModule | None:
    suits = table.is_cpu and ids_M.is_cpu and table.dtype == torch.float32 and ids_M.dtype == torch.int64
    return host.load("sparse_update.c")[0] if suits else None


def merge_in_fixed_shape(ids_M: torch.Tensor, gradients_MD: torch.Tensor, owners: torch.Tensor) -> Merged:
    """Give every position its id's summed gradient, since `unique` would wait for the GPU.

    `owners` is int32 scratch space with an entry for each row.
    """
    positions_M = torch.arange(len(ids_M), dtype=torch.int32, device=ids_M.device)
    owners_M = owners.index_copy_(0, ids_M, positions_M).index_select(0, ids_M)
    summed_MD = torch.zeros_like(gradients_MD).index_add_(0, owners_M, gradients_MD)
    return Merged(ids_M, summed_MD.index_select(0, owners_M), (owners_M == positions_M)[:, None])


def disagreement(kernels: Launcher, device: torch.device) -> str | None:
    """Run every rule natively and in torch on a small table, and name the first that differs."""
    generator = torch.Generator().manual_seed(0)
    for rule in RULES:
        start = torch.randn(9, 37, generator=generator).to(device)
        native, reference = (SparseOptimizer(start.clone(), rule, native=False) for _ in range(2))
        for _ in range(2):
            ids_M = torch.randint(9, (13,), generator=generator).to(device)
            gradients_MD = torch.randn(13, 37, generator=generator).to(device)
            native.step_natively(kernels, ids_M, gradients_MD.clone())
            reference.step(ids_M, gradients_MD)
        if not torch.allclose(native.table, reference.table, atol=1e-4):
            return f"the native {rule} update disagrees with torch"
    return None


@functools.cache
def _checked_kernels(device: torch.device) -> tuple[Launcher | None, str | None]:
    try:
        kernels = nvrtc.load("sparse_update.cu", device)
        reason = disagreement(kernels, device)
        if reason is None:
            return kernels, None
    except Exception as error:  # A missing or mismatched NVRTC fails in many ways.
        if memory.is_out_of_memory(error):
            raise
        reason = f"the native update cannot be built ({error})"
    _log.warning("Sparse updates on %s run in torch: %s", device, reason)
    return None, reason
