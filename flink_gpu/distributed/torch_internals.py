"""Every name that torch keeps private and this package uses. `pyproject.toml` bounds torch's version."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def gloo_group(store: dist.Store, rank: int, size: int, address: str, timeout: float) -> Any:
    """A group that listens only on `address`."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], timedelta(seconds=timeout)
    return gloo(store, rank, size, options)


def count_collectives(group: Any) -> int:
    backends, total = [group], 0
    if isinstance(group, dist.ProcessGroup):
        # Beside NCCL, tensors on the CPU have a backend of their own.
        backends = list({each.name(): each for each in map(group._get_backend, group._device_types)}.values())
    for backend in backends:
        with suppress(RuntimeError):  # Not every backend counts.
            total += backend._get_sequence_number_for_group()
    return total


def backend_error(group: Any, device: torch.device) -> str:
    return group._get_backend(device).get_error().name


def abort_default_group() -> None:
    dist.distributed_c10d._abort_process_group()


def release_unused(*, with_scratch: bool = False) -> None:
    """Give back what torch's pools hold and no tensor uses, and `with_scratch` cuBLAS's workspaces too."""
    if with_scratch:
        torch._C._cuda_clearCublasWorkspaces()
    torch._C._host_emptyCache()
    torch.cuda.empty_cache()


def copy_all(targets: list[Tensor], sources: Sequence[Tensor]) -> None:
    """In one kernel."""
    torch._foreach_copy_(targets, list(sources))


def version_of(tensor: Tensor) -> int:
    """A number that grows with each write."""
    return tensor._version


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def layer_versions(state: Mapping[Any, Any]) -> Any:
    """The versions of its layers' formats that a module's state_dict carries, or None."""
    return getattr(state, "_metadata", None)


def with_layer_versions(state: Mapping[Any, Any], versions: Any) -> Any:
    versioned: Any = OrderedDict(state)
    versioned._metadata = versions
    return versioned


def is_sharded(value: Any) -> bool:
    """Whether `value` is a DTensor, without paying for that module's import."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def unwrap(model: Any) -> Any:
    """The user's own module, from inside DistributedDataParallel and torch.compile."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod") if isinstance(model, nn.Module) else None
    return model if inner is None else unwrap(inner)
