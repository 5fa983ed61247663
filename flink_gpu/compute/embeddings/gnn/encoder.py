"""A stack of layers, and its optimizer."""

from __future__ import annotations

import math
from itertools import pairwise

import torch
from torch import Tensor

from flink_gpu.compute.embeddings.gnn.config import EncoderConfig
from flink_gpu.compute.embeddings.gnn.layers import Gat, Gcn, GraphSage, Layer
from flink_gpu.compute.embeddings.gnn.neighborhoods import Hop
from flink_gpu.kernels.sparse_update import SparseOptimizer

_ROW = 128
_LEVELS = 1 << 16


class Encoder(torch.nn.Module):
    """Maps a node's features and learned floats, and its neighbours', to `outputs` floats.

    A classifier's outputs are its classes, which the heads of a gat layer do not share out.
    """

    feature_scales: Tensor
    feature_bounds: Tensor | None
    """Each feature's lowest and highest value and its origin, where some feature needs more than a scale."""

    def __init__(self, config: EncoderConfig, features: int, outputs: int, *, is_classifier: bool) -> None:
        super().__init__()
        self.config = config
        widths = config.widths(features, outputs)
        self.layers: list[Layer] = []
        for index, sizes in enumerate(pairwise(widths)):
            heads = 1 if is_classifier and index == len(widths) - 2 else config.heads
            self.layers.append(_layer(config, *sizes, heads or 1))
            self.add_module(f"layer{index}", self.layers[-1])
        self.register_buffer("feature_scales", torch.ones(features))
        self.register_buffer("feature_bounds", None)

    @torch.no_grad()
    def initialize(self, generator: torch.Generator) -> None:
        """Glorot's uniform start. A lone layer over learned vectors learns faster from the identity."""
        for parameter in self.parameters():
            if parameter.dim() == 2:
                bound = math.sqrt(6 / sum(parameter.shape))
                parameter.uniform_(-bound, bound, generator=generator)
        first = self.layers[0]
        if len(self.layers) == 1 and not len(self.feature_scales) and len(first.weight) == len(first.bias):
            for weight in (first.weight, first.own_weight):
                if weight is not None:
                    torch.nn.init.eye_(weight)

    def expect_bounds(self, are_expected: bool) -> None:
        """Give `feature_bounds` a place among the weights, or take it away."""
        scales_F = self.feature_scales
        self.feature_bounds = scales_F.new_zeros(3, len(scales_F)) if are_expected else None

    def inputs(self, features_NF: Tensor | None, learned_ND: Tensor | None) -> Tensor:
        if features_NF is not None and self.feature_bounds is not None:
            lows_F, highs_F, origins_F = self.feature_bounds
            has_features_N1 = features_NF.any(dim=1, keepdim=True)
            features_NF = (features_NF.clamp(lows_F, highs_F) - origins_F) * has_features_N1
        parts = [] if features_NF is None else [features_NF * self.feature_scales]
        parts += [] if learned_ND is None else [learned_ND]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def forward(
        self,
        inputs_SD: Tensor,
        degrees_S: Tensor,
        blocks: list[Hop],
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """The outputs of the last block's targets. Dropout applies if there is a `generator`."""
        rows = inputs_SD
        for layer, block in zip(self.layers, blocks, strict=True):
            if generator is not None and self.config.dropout:
                rows = _dropped(rows, self.config.dropout, generator)
            rows = self.activated(layer, layer(rows, degrees_S[: len(rows)], block))
        return rows

    def activated(self, layer: Layer, outputs_ND: Tensor) -> Tensor:
        if layer is self.layers[-1]:
            return outputs_ND
        return torch.nn.functional.elu(outputs_ND) if isinstance(layer, Gat) else outputs_ND.relu()


class EncoderOptimizer:
    """Adam. It moves the parameters and their gradients into one table each, so a step is one update."""

    def __init__(self, encoder: Encoder) -> None:
        config, parameters = encoder.config, list(encoder.parameters())
        assert config.encoder_learning_rate
        sizes = [parameter.numel() for parameter in parameters]
        self._table = parameters[0].new_zeros(math.ceil(sum(sizes) / _ROW), _ROW)
        self._gradients = torch.zeros_like(self._table)
        values, gradients = (
            flat.view(-1)[: sum(sizes)].split(sizes) for flat in (self._table, self._gradients)
        )
        for parameter, value, gradient in zip(parameters, values, gradients, strict=True):
            parameter.data = value.view_as(parameter).copy_(parameter.data)
            parameter.grad = gradient.view_as(parameter)
        self._rows = torch.arange(len(self._table), device=self._table.device)
        self._decay = config.weight_decay or 0.0
        self._adam = SparseOptimizer(self._table, "adam", config.encoder_learning_rate, native=False)
        self.state = self._adam.state

    def step(self, examples: int) -> None:
        """Apply and clear the gradients of a loss that was summed over `examples`."""
        self._adam.step(self._rows, self._gradients.div_(examples).add_(self._table, alpha=self._decay))
        self._gradients.zero_()


def _layer(config: EncoderConfig, inputs: int, outputs: int, heads: int) -> Layer:
    if config.encoder == "gat":
        return Gat(inputs, outputs, has_own_weight=bool(config.residual), heads=heads)
    kind = Gcn if config.encoder == "gcn" else GraphSage
    return kind(inputs, outputs, has_own_weight=bool(config.residual))


def _dropped(rows: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """Dropout from a given generator. Drawing is the main cost, so each draw decides four values."""
    bits = torch.empty(math.ceil(rows.numel() / 4), dtype=torch.int64, device=rows.device)
    draws = (
        bits.random_(-(1 << 63), None, generator=generator).view(torch.int16)[: rows.numel()].view_as(rows)
    )
    kept = torch.ge(draws, round(share * _LEVELS) - _LEVELS // 2, out=torch.empty_like(rows))
    return rows * kept.mul_(1 / (1 - share))
