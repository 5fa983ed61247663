"""Data parallelism whose gradients stay exact when the ranks' batches differ in size."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from flink_gpu.distributed.torch_internals import is_sharded


class GradientWeights:
    """Scales this rank's gradients by the batch's weight before they are averaged over the ranks.

    Only an uneven step installs hooks on the parameters, so the other steps pay nothing.
    """

    def __init__(self) -> None:
        self._weight = 1.0
        self._watches: list[RemovableHandle] = []
        self._scaled: dict[int, RemovableHandle] = {}

    def watch(self, modules: Iterable[nn.Module]) -> None:
        # A sharded module has whole parameters only while it runs, so they are looked up at each call.
        self._watches += [module.register_forward_pre_hook(self._before_forward) for module in modules]

    def set(self, weight: float) -> None:
        self._weight = weight
        while self._scaled:
            self._scaled.popitem()[1].remove()

    def close(self) -> None:
        self.set(1.0)
        while self._watches:
            self._watches.pop().remove()

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        if self._weight == 1.0:
            return
        for parameter in module.parameters():
            if parameter.requires_grad and not is_sharded(parameter) and id(parameter) not in self._scaled:
                self._scaled[id(parameter)] = parameter.register_hook(self._scale)

    def _scale(self, gradient: torch.Tensor) -> torch.Tensor:
        # The mean loss of an empty batch is NaN, which no factor would clear.
        return gradient * self._weight if self._weight else torch.zeros_like(gradient)
