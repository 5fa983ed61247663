"""One training step of a network over an embedding layer, on one rank."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from flink_gpu.compute.recommend.config import CUSTOM_MODEL, TrainingConfig
from flink_gpu.compute.recommend.layer import EmbeddingLayer
from flink_gpu.compute.recommend.lookups import Embedded
from flink_gpu.compute.recommend.networks import logits_of
from flink_gpu.runtime.collectives import Group

# Libraries allocate and compile on first use, which a CUDA graph cannot record.
_EAGER_STEPS = 2

_log = logging.getLogger(__name__)


class Stepper:
    """Trains both in place, so that the ranks together take the step that one would on all their rows.

    On a GPU, a step of the usual size is a CUDA graph: all of it where the layer's shapes are fixed, and
    otherwise the network's forward and backward passes.
    """

    def __init__(
        self, config: TrainingConfig, network: nn.Module, layer: EmbeddingLayer, group: Group
    ) -> None:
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
        # A user's module may branch on its data, which a graph would freeze.
        graphs = on_gpu and config.cuda_graph and config.model != CUSTOM_MODEL
        assert config.batch_size is not None
        self.rows = math.ceil(config.batch_size / group.size)
        """This rank's rows in a step of the usual size."""
        self.replay: Replay | None = Replay(device, self.rows) if graphs else None
        self._is_fixed = layer.has_fixed_shapes and group.size == 1
        capturable = graphs and self._is_fixed
        self.defaults: dict[str, Any] = {"lr": config.learning_rate, "fused": True, "capturable": capturable}
        self.optimizer = torch.optim.Adam([{"params": self._parameters}], **self.defaults)
        self.loss = torch.zeros((), dtype=torch.float64, device=device)
        """The sum of this rank's rows' log losses. The caller reads it and sets it back to zero."""
        has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        self.autocasts = has_bf16 and config.gpu_precision == "bf16"
        self._names: list[tuple[str, ...]] = []

    def __call__(self, batch: Mapping[str, Any], following: Mapping[str, Any] | None = None) -> None:
        """Train on `batch`, while the ids of the `following` one travel."""
        with _products(self._layer.device, tf32=self._config.gpu_precision != "fp32"):
            if self.replay is not None and self._is_fixed:
                self.replay(self._whole_step, [batch["dense"], batch["label"], batch["ids"]])
            else:
                self._step(batch, following, self.replay)

    def _whole_step(self, dense: Tensor, labels: Tensor, ids: Tensor) -> Sequence[Tensor]:
        # A capture that failed may have left some.
        self._layer.forget_lookups()
        self._step({"dense": dense, "label": labels, "ids": ids}, None, None)
        return ()

    def _step(
        self, batch: Mapping[str, Any], following: Mapping[str, Any] | None, replay: Replay | None
    ) -> None:
        layer, group = self._layer, self._group
        packs = layer(batch).packs
        self._names = list(packs)
        if following is not None:
            layer.prefetch(following)
        inputs = [batch["dense"], batch["label"], *(each.detach() for each in packs.values())]
        gradients = self._backward(*inputs) if replay is None else replay(self._backward, inputs)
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
        """Store the network's gradients, and return those of the vectors."""
        if not len(labels):
            self._gradients.zero_()
            return [torch.zeros_like(each) for each in packs]
        packs = tuple(each.detach().requires_grad_() for each in packs)
        with torch.autocast(dense.device.type, torch.bfloat16, self.autocasts, cache_enabled=False):
            logits = logits_of(self._network, dense, Embedded(self._names, packs))
        total = nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        self.loss += total.detach()
        gradients = torch.autograd.grad(
            total / len(labels), [*packs, *self._parameters], materialize_grads=True
        )
        if self._views:
            torch._foreach_copy_(self._views, gradients[len(packs) :])
        penalty = 2 * self._config.l2 / len(labels)
        return [
            gradient.add(vectors.detach(), alpha=penalty) if penalty else _own(gradient, gradients)
            for vectors, gradient in zip(packs, gradients, strict=False)
        ]


def _own(gradient: Tensor, gradients: Sequence[Tensor]) -> Tensor:
    """A gradient that the update may overwrite. Autograd gives the terms of a sum one between them."""
    address = gradient.untyped_storage().data_ptr()
    is_shared = sum(other.untyped_storage().data_ptr() == address for other in gradients) > 1
    return gradient.clone(memory_format=torch.contiguous_format) if is_shared else gradient.contiguous()


class Replay:
    """Runs a function eagerly at first, then records it as a CUDA graph and replays that.

    Inputs of other than `rows` rows run eagerly, as do all if the recording fails. It does not
    keep the function: in a reference cycle, the graph could be freed during another's capture.
    """

    def __init__(self, device: torch.device, rows: int) -> None:
        self.fallback: str | None = None
        self._rows = rows
        self._stream = torch.cuda.Stream(device)
        self._graph = torch.cuda.CUDAGraph()
        self._inputs: list[Tensor] = []
        self._outputs: Sequence[Tensor] = ()
        self._calls = 0

    def __call__(self, function: Callable[..., Sequence[Tensor]], inputs: list[Tensor]) -> Sequence[Tensor]:
        if self.fallback or len(inputs[0]) != self._rows:
            return function(*inputs)
        self._inputs = self._inputs or [torch.empty_like(each) for each in inputs]
        for fixed, given in zip(self._inputs, inputs, strict=True):
            fixed.copy_(given)
        self._calls += 1
        if self._calls <= _EAGER_STEPS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._outputs = function(*self._inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return self._outputs
        if self._calls == _EAGER_STEPS + 1 and not self._record(function):
            return function(*inputs)
        self._graph.replay()
        return self._outputs

    def _record(self, function: Callable[..., Sequence[Tensor]]) -> bool:
        try:
            # The outer context restores the current stream even when a failed capture does not.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"),
            ):
                self._outputs = function(*self._inputs)
        except RuntimeError as error:
            self.fallback = str(error).strip()[:200] or type(error).__name__
            _log.warning("Steps run without a CUDA graph: %s", self.fallback)
        return self.fallback is None


@contextmanager
def _products(device: torch.device, *, tf32: bool) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    flags = torch.backends.cuda.matmul
    before, flags.fp32_precision = flags.fp32_precision, "tf32" if tf32 else "ieee"
    try:
        yield
    finally:
        flags.fp32_precision = before
