"""Trains a model that does not fit on its device, by keeping part of it in host memory."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from flink_gpu.checks import check_size
from flink_gpu.compute.training.activations import ActivationSwapper
from flink_gpu.distributed.collectives import Group
from flink_gpu.distributed.torch_internals import is_sharded, unwrap
from flink_gpu.errors import UsageError
from flink_gpu.runtime import memory
from flink_gpu.runtime.discovery import free_host_memory

# A trained parameter comes with a gradient and, as in Adam, two moments.
_COPIES_IN_TRAINING = 4
# Parameters come to the device in pieces of at most this part of the model, where its modules allow.
_PIECES = 8


class Offload:
    """The offloading of one model, and a running account of it.

    It acts whenever the model is called. Used as a context manager, it also covers other code, such as
    a costly loss or a method other than `forward`.

    `activation_bytes` have been copied to the host so far, and `peak_activation_bytes` is the most that
    the forward pass has left on the device. `parameter_bytes` counts parameters and gradients in both
    directions, assuming one backward pass for each forward pass that records gradients.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        group: Group,
        budget: int | str | None,
        parameters: bool | None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"ctx.offload takes a torch.nn.Module, not a {type(model).__name__}.")
        if any(map(is_sharded, model.parameters())):
            raise UsageError(
                "This model's parameters are already sharded. Call ctx.offload once for a model."
            )
        budget = default_budget(device, model.parameters()) if budget is None else budget
        self.budget = check_size(budget, "budget", 0)
        state_bytes = _bytes(model.parameters()) + (_COPIES_IN_TRAINING - 1) * _bytes(
            _trained(model.parameters())
        )
        self.offloads_parameters = state_bytes > self.budget if parameters is None else parameters
        self.parameter_bytes = 0
        self.units: list[nn.Module] = []
        self._hooks: list[RemovableHandle] = []
        self._scopes: list[ExitStack] = []
        if self.offloads_parameters:
            if unwrap(model) is not model:
                raise UsageError(
                    f"The parameters and optimizer state ({state_bytes:,} bytes) go to the host, which "
                    "cannot be done inside DistributedDataParallel or torch.compile.\n"
                    "Call ctx.offload before wrapping the model, or pass parameters=False."
                )
            state_bytes = self._shard(model, device, group)
        else:
            model.to(device)
        swapper = ActivationSwapper(device, max(0, self.budget - state_bytes))
        self._swapper: ActivationSwapper | None = swapper
        self._tally = swapper.tally
        self._hooks += [
            model.register_forward_pre_hook(self._before_forward, prepend=True),
            model.register_forward_hook(self._after_forward, always_call=True),
        ]

    @property
    def activation_bytes(self) -> int:
        return self._tally.swapped

    @property
    def peak_activation_bytes(self) -> int:
        return self._tally.peak

    @property
    def bytes_swapped(self) -> int:
        return self.activation_bytes + self.parameter_bytes

    def __enter__(self) -> Offload:
        scope = ExitStack()
        if (swapper := self._swapper) is not None:
            scope.enter_context(torch.autograd.graph.saved_tensors_hooks(swapper.pack, swapper.unpack))
        self._scopes.append(scope)
        return self

    def __exit__(self, *exception: object) -> None:
        self._scopes.pop().close()

    def __deepcopy__(self, memo: dict) -> Offload:
        """A copy of the model, as for a moving average, has hooks that lead to this same account."""
        return self

    def __repr__(self) -> str:
        return (
            f"Offload(activation_bytes={self.activation_bytes:_}, parameter_bytes={self.parameter_bytes:_})"
        )

    def close(self) -> None:
        """Stop swapping activations. Parameters that went to the host stay there."""
        while self._hooks:
            self._hooks.pop().remove()
        if self._swapper is not None:
            self._swapper.settle()
        self._swapper, self.units = None, []

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        self.__enter__()

    def _after_forward(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self.__exit__()

    def _shard(self, model: nn.Module, device: torch.device, group: Group) -> int:
        """Hand the parameters to FSDP, and return how many bytes of them it will hold on the device."""
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

        for name, parameter in model.named_parameters():
            if parameter.ndim == 0:
                raise UsageError(
                    f"Parameter {name!r} is a scalar, which cannot be sharded. Give it shape (1,)."
                )
        for tensor in (*model.parameters(), *model.buffers()):
            group.broadcast(tensor.data)
        self._refuse_stale_optimizers(model)

        mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, device.type)  # type: ignore[arg-type]
        policy = CPUOffloadPolicy(pin_memory=device.type == "cuda")
        uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
        self.units = [*_units(model, _bytes(model.parameters()) // _PIECES, uses), model]
        sizes = []
        for unit in self.units:
            own = [parameter for parameter in unit.parameters() if not is_sharded(parameter)]
            sizes.append(_bytes(own))
            self._count_traffic(unit, _bytes(own) // group.size, _bytes(_trained(own)) // group.size)
            fully_shard(unit, mesh=mesh, offload_policy=policy, reshard_after_forward=True)
        # The model's own parameters and gradients; a running piece, its gradients, and the next piece.
        return 2 * sizes[-1] + 3 * max(sizes[:-1], default=0)

    def _count_traffic(self, unit: nn.Module, parameter_bytes: int, gradient_bytes: int) -> None:
        def count(module: nn.Module, inputs: Any) -> None:
            backward = parameter_bytes + gradient_bytes if torch.is_grad_enabled() else 0
            self.parameter_bytes += parameter_bytes + backward

        self._hooks.append(unit.register_forward_pre_hook(count))

    def _refuse_stale_optimizers(self, model: nn.Module) -> None:
        """Sharding replaces the parameters. An optimizer that holds the old ones would train nothing."""
        replaced = weakref.WeakValueDictionary({id(parameter): parameter for parameter in model.parameters()})

        def check(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
            if replaced and any(
                id(each) in replaced for group in optimizer.param_groups for each in group["params"]
            ):
                raise UsageError(
                    "The optimizer was made before ctx.offload moved the model's parameters to the host.\n"
                    "Make the optimizer after that call, or pass parameters=False."
                )

        self._hooks.append(register_optimizer_step_pre_hook(check))


def _units(module: nn.Module, limit: int, uses: Counter[int]) -> Iterator[nn.Module]:
    """The submodules whose parameters come to the device together. None lies inside another."""
    for child in module.children():
        inside = Counter(id(parameter) for _, parameter in child.named_parameters(remove_duplicate=False))
        if not inside:
            continue
        is_called = type(child).forward is not nn.Module.forward
        # A tied weight has to stay with a module that contains all of its users.
        is_closed = all(count == uses[key] for key, count in inside.items())
        # Attention reads its projection's weights without calling it.
        is_atomic = isinstance(child, nn.MultiheadAttention) or any(
            True for _ in child.parameters(recurse=False)
        )
        is_atomic = is_atomic or torch.nn.utils.parametrize.is_parametrized(child)
        if is_called and is_closed and (is_atomic or _bytes(child.parameters()) <= limit):
            yield child
        elif not is_atomic:
            yield from _units(child, limit, uses)


def _trained(parameters: Iterable[nn.Parameter]) -> Iterator[nn.Parameter]:
    return (parameter for parameter in parameters if parameter.requires_grad)


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def default_budget(device: torch.device, own: Iterable[torch.Tensor] = ()) -> int:
    """Half of what is left beside tensors other than `own`. The rest is for the layer being computed."""
    if device.type != "cuda":
        return free_host_memory() // 2
    held = _bytes(tensor for tensor in own if tensor.device == device)
    return max(memory.capacity(device) - torch.cuda.memory_allocated(device) + held, 0) // 2
