"""One training step of a network over an embedding layer, on one rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flink_gpu.compute.recommend.config import TrainingConfig
from flink_gpu.compute.recommend.features import Objective
from flink_gpu.compute.recommend.layer import EmbeddingLayer
from flink_gpu.compute.recommend.lookups import Embedded
from flink_gpu.compute.recommend.networks import outputs_of
from flink_gpu.compute.recommend.targets import LABEL, ROW_WEIGHT
from flink_gpu.distributed.collectives import Group
from flink_gpu.distributed.torch_internals import copy_all
from flink_gpu.kernels.precision import float32_products, has_bf16
from flink_gpu.kernels.replay import Replay, refusal


class Stepper:
    """Trains both in place, so that the ranks together take the step that one would on all their rows.

    On a GPU, a step of the usual size is a CUDA graph: all of it where the layer's shapes are fixed, and
    otherwise the network's forward and backward passes.
    """

    def __init__(
        self,
        config: TrainingConfig,
        network: nn.Module,
        layer: EmbeddingLayer,
        objective: Objective,
        group: Group,
    ) -> None:
        self.objective = objective
        self.observe: Callable[[Tensor, Tensor, Tensor | None], None] | None = None
        """Is shown each batch's outputs, labels and weights, before the batch is learned."""
        self._config, self._network, self._layer, self._group = config, network, layer, group
        device, on_gpu = layer.device, layer.device.type == "cuda"
        self._parameters = [each for each in network.parameters() if each.requires_grad]
        # One buffer holds all dense gradients, so that one all-reduce serves them.
        sizes = [each.numel() for each in self._parameters]
        self._gradients = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
        self._views = [
            part.view_as(each)
            for part, each in zip(self._gradients.split(sizes), self._parameters, strict=True)
        ]
        for parameter, view in zip(self._parameters, self._views, strict=True):
            parameter.grad = view
        graphs = on_gpu and config.cuda_graph and refusal() is None
        assert config.batch_size is not None
        self.rows = math.ceil(config.batch_size / group.size)
        """This rank's rows in a step of the usual size."""
        self.replay = Replay[Sequence[Tensor]](device) if graphs else None
        self._is_fixed = layer.has_fixed_shapes and group.size == 1
        capturable = graphs and self._is_fixed
        self.defaults: dict[str, Any] = {"lr": config.learning_rate, "fused": True, "capturable": capturable}
        self.optimizer = torch.optim.Adam([{"params": self._parameters}], **self.defaults)
        self.loss = torch.zeros((), dtype=torch.float64, device=device)
        """The sum of this rank's rows' losses. The caller reads it and sets it back to zero."""
        self.weight = torch.zeros_like(self.loss)
        """Likewise, of their weights."""
        self.autocasts = on_gpu and has_bf16(config.gpu_precision)
        self._names: list[tuple[str, ...]] = []

    def __call__(self, batch: Mapping[str, Any], following: Mapping[str, Any] | None = None) -> None:
        """Train on `batch`, while the ids of the `following` one travel."""
        self._entries = ["dense", LABEL, *[ROW_WEIGHT] * (ROW_WEIGHT in batch)]
        with float32_products(self._layer.device, self._config.gpu_precision):
            if self.replay is not None and self._is_fixed:
                self._replayed(self._whole_step, [batch[name] for name in (*self._entries, "ids")])
            else:
                self._step(batch, following, partial(self._replayed, self._backward))

    def _replayed(self, function: Callable[..., Sequence[Tensor]], inputs: list[Tensor]) -> Sequence[Tensor]:
        if self.replay is None or len(inputs[0]) != self.rows:
            return function(*inputs)
        return self.replay(function, inputs)

    def _whole_step(self, *parts: Tensor) -> Sequence[Tensor]:
        batch = dict(zip((*self._entries, "ids"), parts, strict=True))
        self._step(batch, None, lambda inputs: self._backward(*inputs))
        return ()

    def _step(
        self,
        batch: Mapping[str, Any],
        following: Mapping[str, Any] | None,
        backward: Callable[[list[Tensor]], Sequence[Tensor]],
    ) -> None:
        layer, group = self._layer, self._group
        packs = layer(batch).packs
        self._names = list(packs)
        if following is not None:
            layer.prefetch(following)
        inputs = [*(batch[name] for name in self._entries), *(each.detach() for each in packs.values())]
        gradients = backward(inputs)
        for vectors, gradient in zip(packs.values(), gradients, strict=True):
            vectors.grad = gradient
        layer.send_gradients(overwrite=True)
        if group.size > 1:
            self._gradients *= getattr(batch, "weight", 1.0) / group.size
        finish = group.start_all_reduce(self._gradients)
        layer.step()
        finish()
        self.optimizer.step()

    def _backward(self, dense: Tensor, labels: Tensor, *packs: Tensor) -> Sequence[Tensor]:
        """Store the network's gradients, and return those of the vectors. Any weights precede the packs."""
        weights, packs = (packs[0], packs[1:]) if ROW_WEIGHT in self._entries else (None, packs)
        if not len(labels):
            self._gradients.zero_()
            return [torch.zeros_like(each) for each in packs]
        packs = tuple(each.detach().requires_grad_() for each in packs)
        with torch.autocast(dense.device.type, torch.bfloat16, self.autocasts, cache_enabled=False):
            outputs = outputs_of(self._network, dense, Embedded(self._names, packs), self.objective.width)
        if self.observe is not None:
            self.observe(outputs.detach(), labels, weights)
        losses = self.objective.losses(outputs, labels)
        total = losses.sum() if weights is None else losses @ weights
        self.loss += total.detach()
        self.weight += len(labels) if weights is None else weights.sum()
        gradients = torch.autograd.grad(
            total / len(labels), [*packs, *self._parameters], materialize_grads=True
        )
        if self._views:
            copy_all(self._views, gradients[len(packs) :])
        penalty = 2 * self._config.l2 / len(labels)
        if not penalty:
            return [_own(gradient, gradients) for gradient in gradients[: len(packs)]]
        factors = penalty if weights is None else penalty * weights[:, None, None]
        return [gradient + factors * each.detach() for each, gradient in zip(packs, gradients, strict=False)]


def _own(gradient: Tensor, gradients: Sequence[Tensor]) -> Tensor:
    """A gradient that the update may overwrite. Autograd gives the terms of a sum one between them."""
    address = gradient.untyped_storage().data_ptr()
    is_shared = sum(other.untyped_storage().data_ptr() == address for other in gradients) > 1
    return gradient.clone(memory_format=torch.contiguous_format) if is_shared else gradient.contiguous()
