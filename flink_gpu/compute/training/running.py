"""Runs a user's loop as one rank of a gang, and carries its result back."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import cloudpickle
import torch
from torch import nn

from flink_gpu.compute.training.context import Context
from flink_gpu.distributed.gang import Gang
from flink_gpu.distributed.torch_internals import is_sharded, unwrap
from flink_gpu.errors import UsageError
from flink_gpu.storage.paths import AnyPath


def run_loop(
    gang: Gang,
    loop: Callable[[Context], Any],
    *,
    seed: int,
    folder: AnyPath | None = None,
    trial: Mapping[str, Any] | None = None,
    resumes_after: int = 0,
) -> bytes:
    """Call `loop`, and return its result for `load_result`."""
    context = Context(
        gang, seed=seed, folder=folder, trial=trial, resumes_after=resumes_after, announces_resume=True
    )
    with closing(context):
        result = loop(context)
        context.report_idleness()
    buffer = io.BytesIO()
    result = _without_gang(result)
    try:
        torch.save(result, buffer, pickle_module=cloudpickle)
    except Exception as error:
        raise UsageError(
            f"The result of rank {gang.rank} cannot be sent back: {error}.\n"
            "Return numbers, tensors, models or other values that can be pickled."
        ) from None
    return buffer.getvalue()


def load_result(content: bytes) -> Any:
    """The loop's result, with its tensors on the CPU, since the client may have no GPU."""
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)


def _without_gang(value: Any) -> Any:
    """The value without what only works inside the gang."""
    if is_sharded(value) or (isinstance(value, nn.Module) and any(map(is_sharded, value.parameters()))):
        raise UsageError(
            "The loop returned parameters that are sharded. Return ctx.state_dict(model) instead."
        )
    if isinstance(value, dict):
        value.update({key: new for key, old in value.items() if (new := _without_gang(old)) is not old})
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_without_gang, value))
    return unwrap(value)
