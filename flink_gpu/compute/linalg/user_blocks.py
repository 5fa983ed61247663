"""Hands one block to the user's function, and checks what comes back."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import torch

from flink_gpu.compute.linalg.block_math import HOST, Tile
from flink_gpu.compute.linalg.sparse import Csr
from flink_gpu.errors import DataError, FunctionError, SetupError
from flink_gpu.runtime import memory


class BlockCaller:
    """Calls `function` on copies of blocks. `sparse` says which kind of result it has promised.

    With `fall_back`, which is told why, a function that fails on a GPU's blocks gets the host's from then on.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        library: str,
        sparse: bool,
        fall_back: Callable[[str], None] | None,
    ) -> None:
        self._function, self._library, self._sparse, self._fall_back = function, library, sparse, fall_back
        self._needs_host = False

    def __call__(self, block: Tile) -> Tile:
        may_retry = isinstance(block, torch.Tensor) and block.is_cuda
        if not self._needs_host:
            try:
                return self._apply(block, block)
            except (FunctionError, SetupError) as failure:
                if self._fall_back is None or not may_retry:
                    raise
                self._fall_back(f"{str(failure).splitlines()[0].rstrip('.')}, when it ran on {block.device}")
                self._needs_host = True
        return self._apply(block.to(HOST), block)

    def _apply(self, given: Tile, block: Tile) -> Tile:
        return _checked(_call(self._function, _copy_for(self._library, given)), block, self._sparse)


def _call(function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return function(argument)
    except Exception as error:
        if memory.is_out_of_memory(error):
            raise
        frames = error.__traceback__.tb_next if error.__traceback__ else None
        trace = "".join(traceback.format_exception(type(error), error, frames))
        raise FunctionError(
            f"The map_blocks function raised {type(error).__name__}: {error}\n{trace}"
        ) from None


def _checked(result: Any, block: Tile, sparse: bool) -> Tile:
    if scipy.sparse.issparse(result) != sparse:
        kind = "dense" if sparse else "sparse"
        raise DataError(
            f"The map_blocks function returned a {kind} block.\nPass sparse={not sparse} to map_blocks."
        )
    shape = tuple(getattr(result, "shape", ()))
    if len(shape) not in (1, 2) or shape[0] != len(block):
        got = f"shape {shape}" if shape else f"a {type(result).__name__}"
        raise DataError(
            f"The map_blocks function returned {got} for a block of {len(block)} rows.\n"
            "Return an array with one row for each row of the block."
        )
    result = result if len(shape) == 2 else result.reshape(-1, 1)
    converted = Csr.from_scipy(result).summed() if sparse else _as_tensor(result)
    if converted.dtype.is_complex:
        raise DataError(
            "The map_blocks function returned complex numbers.\nReturn their real parts or lengths."
        )
    return converted.to(block.dtype).to(block.device)


def _copy_for(library: str, block: Tile) -> Any:
    if isinstance(block, Csr):
        return block.scipy.copy()
    if library == "torch":
        return block.clone()
    if not block.is_cuda:
        return block.numpy().copy()
    try:
        import cupy
    except ImportError:
        raise SetupError(
            "map_blocks hands GPU blocks over as CuPy arrays, but CuPy is missing.\n"
            'Install it, or pass library="torch".'
        ) from None
    return cupy.from_dlpack(block.clone())


def _as_tensor(result: Any) -> torch.Tensor:
    # Copies, since the function may fill the same buffer on its next call.
    if isinstance(result, torch.Tensor):
        return result.detach().clone()
    if isinstance(result, np.ndarray):
        return torch.from_numpy(np.array(result))
    return torch.from_dlpack(result).clone()
