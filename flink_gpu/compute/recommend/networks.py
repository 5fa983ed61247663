"""The dense layers of the built-in models. Each maps `(dense, embedded)` to a row's outputs, one a label.

Shapes: B rows, N dense values, F features with vectors, D their width, L labels.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from flink_gpu.compute.recommend import attention
from flink_gpu.compute.recommend.config import TWO_TOWER, TrainingConfig
from flink_gpu.compute.recommend.features import Features
from flink_gpu.compute.recommend.lookups import Embedded
from flink_gpu.compute.recommend.pairs import Pairs
from flink_gpu.compute.recommend.specs import Cross, FeatureSpecs
from flink_gpu.compute.recommend.table_specs import EmbeddingTable
from flink_gpu.errors import UsageError
from flink_gpu.kernels.pairwise_dots import dots_width, pairwise_dots

WIDE = ":wide"
"""Ends the name of a feature's table of weights."""

_WITH_WIDE_PART = ("wide_deep", "deepfm")
_BOTTOM = (64,)
_CROSS_LAYERS = 2
# In a tower, the layers' first outputs would otherwise drown the ids' small first vectors.
_LAYERS_SHARE = 0.1


def tables_of(config: TrainingConfig, features: Features) -> dict[str, EmbeddingTable]:
    """The tables that a model reads. In a wide part, each feature has a weight, and a cross has only that."""
    check_specs(config, features.specs)
    specs, tables = {spec.name: spec for spec in features.specs.sparse}, {}
    for name, table in features.tables(config.dim).items():
        spec = specs.get(name)
        if config.model not in _WITH_WIDE_PART or not isinstance(spec, Cross) or spec.dim is not None:
            tables[name] = table
        if config.model in _WITH_WIDE_PART and spec is not None:
            tables[name + WIDE] = dataclasses.replace(
                table, dim=features.objective.width, input=name, init_scale=0.0
            )
    return features.arranged(tables)


def check_specs(config: TrainingConfig, specs: FeatureSpecs) -> None:
    """Refuse features that the model cannot use."""
    for spec in specs.sparse:
        if spec.name.endswith(WIDE):
            raise UsageError(f"A feature's name cannot end in {WIDE!r}. Give {spec.name!r} another name=.")
        if config.model in ("deepfm", "dlrm", TWO_TOWER) and spec.dim not in (None, config.dim):
            raise UsageError(
                f"{config.model} multiplies the features' vectors, so {spec.name!r} cannot have its own dim."
            )
    if config.bottom is not None and not specs.dense:
        raise UsageError("bottom shapes the layers for dense features, and there are none. Leave it out.")


def build(config: TrainingConfig, features: Features) -> nn.Module:
    """A built-in network whose weights are still to be drawn or loaded, so that it takes no memory."""
    tables, objective = tables_of(config, features), features.objective
    places = {name for history in features.specs.histories for name in history.places}
    # In the order of the layer's packs, which can then be used without a copy.
    ordered = sorted(tables.items(), key=lambda item: item[1].pooling is not None)
    deep = {name: table.dim for name, table in ordered if table.input is None and name not in places}
    wide = tuple(name for name, table in ordered if table.input is not None)
    for history in features.specs.histories:
        deep |= dict.fromkeys(attention.names_of(history), tables[history.of].dim)
    sizes = features.dense_width, objective.width
    with torch.device("meta"):
        if isinstance(objective, Pairs):
            return TwoTowers(config, features, objective).float()
        if config.model in _WITH_WIDE_PART:
            return around(WideAndDeep(config, *sizes, deep, wide), config, features).float()
        return around(
            (DLRM if config.model == "dlrm" else DCNv2)(config, *sizes, deep), config, features
        ).float()


def around(network: nn.Module, config: TrainingConfig, features: Features) -> nn.Module:
    """The network, behind the attention that any histories need."""
    if not (histories := features.specs.histories):
        return network
    dims = [features.specs.named(history.of).dim or config.dim for history in histories]
    return attention.Attending(network, histories, dims)


def draw_weights(network: nn.Module, seed: int) -> nn.Module:
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, parameter in network.named_parameters():
        weights[name] = torch.zeros(parameter.shape, dtype=torch.float32)
        if parameter.dim() == 2:
            bound = 1 / math.sqrt(max(parameter.shape[1], 1))
            weights[name].uniform_(-bound, bound, generator=generator)
    network.load_state_dict(weights, assign=True)
    return network


class _Linear(nn.Module):
    """Takes its input in parts, which spares joining them. A part may have no columns."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None

    def forward(self, *parts: Tensor) -> Tensor:
        filled = [part for part in parts if part.shape[1]] or [parts[0]]
        weights = self.weight.split([part.shape[1] for part in filled], 1) if filled[1:] else [self.weight]
        result = nn.functional.linear(filled[0], weights[0], self.bias)
        for part, weight in zip(filled[1:], weights[1:], strict=True):
            result.addmm_(part.to(result.dtype), weight.T.to(result.dtype))
        return result


class _Tower(nn.Module):
    """Hidden layers with ReLU, then a linear one."""

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int, dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Linear(*sizes) for sizes in pairwise([inputs, *hidden, outputs]))
        self._dropout = dropout

    def forward(self, *parts: Tensor) -> Tensor:
        first, *others = self.layers
        values = first(*parts)
        for layer in others:
            values = values.relu_()
            values = layer(nn.functional.dropout(values, self._dropout) if self._drops else values)
        return values

    @property
    def _drops(self) -> bool:
        return self.training and self._dropout > 0


class WideAndDeep(nn.Module):
    """Cheng and others, 2016. With the pairwise terms of a factorisation machine, it is DeepFM."""

    def __init__(
        self,
        config: TrainingConfig,
        dense_width: int,
        labels: int,
        deep: Mapping[str, int],
        wide: tuple[str, ...],
    ) -> None:
        super().__init__()
        self._deep, self._wide, self._factorises = tuple(deep), wide, config.model == "deepfm"
        self.tower = _Tower(dense_width + sum(deep.values()), config.hidden, labels, config.dropout)
        self.linear = _Linear(dense_width, labels, bias=False) if dense_width else None

    def forward(self, dense_BN: Tensor, embedded: Embedded) -> Tensor:
        vectors = [embedded.concat(self._deep)] if self._deep else []
        outputs_BL = self.tower(dense_BN, *vectors).float()
        if self.linear is not None:
            outputs_BL = outputs_BL + self.linear(dense_BN)
        if self._wide:
            outputs_BL = outputs_BL + embedded.stack(self._wide).sum(1)
        if self._factorises and self._deep:
            vectors_BFD = embedded.stack(self._deep)
            pairs_B = (vectors_BFD.sum(1).square().sum(1) - vectors_BFD.square().sum((1, 2))) / 2
            outputs_BL = outputs_BL + pairs_B[:, None]
        return outputs_BL


class DLRM(nn.Module):
    """Naumov and others, 2019: the dot products of all pairs of vectors, one being the dense values'."""

    def __init__(
        self, config: TrainingConfig, dense_width: int, labels: int, deep: Mapping[str, int]
    ) -> None:
        super().__init__()
        self._deep = tuple(deep)
        hidden = _BOTTOM if config.bottom is None else config.bottom
        self.bottom = _Tower(dense_width, hidden, config.dim, config.dropout) if dense_width else None
        self.top = _Tower(
            config.dim + dots_width(len(deep) + (dense_width > 0)), config.hidden, labels, config.dropout
        )

    def forward(self, dense_BN: Tensor, embedded: Embedded) -> Tensor:
        parts = [embedded.stack(self._deep)] if self._deep else []
        if self.bottom is None:
            # The mean vector stands in, or a lone feature would give the top layers no input.
            summary_BD, vectors_BFD = parts[0].mean(1), parts[0]
        else:
            summary_BD = self.bottom(dense_BN).relu()
            vectors_BFD = torch.cat([summary_BD[:, None].float(), *parts], dim=1)
        return self.top(summary_BD, pairwise_dots(vectors_BFD))


class DCNv2(nn.Module):
    """Wang and others, 2021, in its parallel form: cross layers beside the hidden ones."""

    def __init__(
        self, config: TrainingConfig, dense_width: int, labels: int, deep: Mapping[str, int]
    ) -> None:
        super().__init__()
        self._deep = tuple(deep)
        width, rank = dense_width + sum(deep.values()), config.cross_rank
        self.crosses = nn.ModuleList(
            nn.Sequential(_Linear(width, rank, bias=False), _Linear(rank, width))
            if rank
            else _Linear(width, width)
            for _ in range(config.cross_layers or _CROSS_LAYERS)
        )
        self.tower = _Tower(width, config.hidden, labels, config.dropout)
        self.head = _Linear(width, labels, bias=False)

    def forward(self, dense_BN: Tensor, embedded: Embedded) -> Tensor:
        inputs = torch.cat([dense_BN, embedded.concat(self._deep)], dim=1) if self._deep else dense_BN
        crossed = inputs
        for layer in self.crosses:
            crossed = torch.addcmul(crossed, inputs, layer(crossed))
        return self.head(crossed) + self.tower(inputs)


class TwoTowers(nn.Module):
    """A unit vector for the user, and beside it one for the item. Neither reads the other's features."""

    def __init__(self, config: TrainingConfig, features: Features, pairs: Pairs) -> None:
        super().__init__()
        self.user, self.item = (_PairSide(config, features, own) for own in (pairs.user, pairs.item))

    def forward(self, dense_BN: Tensor, embedded: Embedded) -> Tensor:
        return torch.cat([self.user(dense_BN, embedded), self.item(dense_BN, embedded)], dim=1)


class _PairSide(nn.Module):
    """The sum of some columns' vectors, plus what layers make of those and of the dense values."""

    def __init__(self, config: TrainingConfig, features: Features, own: Sequence[str]) -> None:
        super().__init__()
        specs = features.specs
        self._names = tuple(spec.name for spec in specs.sparse if getattr(spec, "column", None) in own)
        self._histories = [
            (at - len(specs.histories), h) for at, h in enumerate(specs.histories) if h.column in own
        ]
        ends = list(accumulate(len(scaling.means) for scaling in features.scalings))
        spans = zip(specs.dense, pairwise([0, *ends]), strict=True)
        self._spans = [slice(*span) for spec, span in spans if spec.column in own]
        inputs = sum(span.stop - span.start for span in self._spans)
        self._is_deep = bool(config.hidden)
        inputs += self._is_deep * config.dim * (len(self._names) + len(self._histories))
        self.layers = _Tower(inputs, config.hidden, config.dim, config.dropout) if inputs else None

    def forward(self, dense_BN: Tensor, embedded: Embedded) -> Tensor:
        parts = [embedded[name] for name in self._names]
        for column, history in self._histories:
            is_filled_BT = attention.filled_places(dense_BN[:, column], history.length)
            shares_BT = is_filled_BT / is_filled_BT.sum(1, keepdim=True).clamp_min(1)
            parts.append((embedded.stack(history.places) * shares_BT[:, :, None]).sum(1))
        if self.layers is not None:
            inputs = [*(dense_BN[:, span] for span in self._spans), *(parts if self._is_deep else ())]
            parts.append(_LAYERS_SHARE * self.layers(*inputs).float())
        return nn.functional.normalize(reduce(torch.add, parts), dim=1)


def outputs_of(network: nn.Module, dense_BN: Tensor, embedded: Embedded, width: int) -> Tensor:
    """As float32 of the shape [rows, width]."""
    outputs, rows = network(dense_BN, embedded), len(dense_BN)
    if not isinstance(outputs, Tensor) or outputs.shape not in [(rows, width), *[(rows,)] * (width == 1)]:
        found = (
            f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        )
        each = "a logit" if width == 1 else f"{width} values, one a label,"
        name = type(attention.inside(network)).__name__
        raise UsageError(f"{name} must return {each} for each of {rows} rows, not {found}.")
    return outputs.reshape(rows, width).float()
