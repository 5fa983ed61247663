"""A user's torch module as a decoder."""

from __future__ import annotations

import inspect

import torch
from torch import Tensor

from flink_gpu.compute.embeddings.decoders import BUILT_IN, Decoder, score_grid
from flink_gpu.compute.fitting.settings import CUSTOM_MODEL
from flink_gpu.errors import UsageError


class QueryModule(Decoder):
    """A user's module: `forward(head, relation)` maps rows to queries, compared by dot product."""

    name = CUSTOM_MODEL
    formula = "(module(h, r) * t).sum(-1)"
    module: torch.nn.Module

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module

    def relation_dim(self, dim: int) -> int:
        return int(getattr(self.module, "relation_dim", dim))

    def query(self, source: Tensor, relation: Tensor) -> Tensor:
        leading = torch.broadcast_shapes(source.shape[:-1], relation.shape[:-1])
        source_QD, relation_QD = (part.expand(*leading, -1).flatten(0, -2) for part in (source, relation))
        return _shaped(self.module(source_QD, relation_QD), source_QD.shape).unflatten(0, leading)


class ScoreModule(QueryModule):
    """A user's module: `forward(head, relation, tail)` broadcasts its arguments and returns scores."""

    formula = "module(h, r, t)"

    def score(self, source_QD: Tensor, relation_QD: Tensor, target_QD: Tensor) -> Tensor:
        shape = torch.broadcast_shapes(source_QD.shape[:-1], relation_QD.shape[:-1], target_QD.shape[:-1])
        return _shaped(self.module(source_QD, relation_QD, target_QD), shape)

    def score_targets(self, source_QD: Tensor, relation_QD: Tensor, targets_ND: Tensor) -> Tensor:
        return score_grid(self, source_QD[:, None], relation_QD[:, None], targets_ND[None])


def make_decoder(model: str, module: torch.nn.Module | None = None) -> Decoder:
    if model != CUSTOM_MODEL:
        if module is not None:
            raise UsageError(f"This is a {model} model, which takes no module. Leave out decoder=.")
        return BUILT_IN[model]
    if module is None:
        raise UsageError(
            "This model's decoder is a torch module, whose code is not stored. "
            "Pass an instance of it: embeddings.load(folder, decoder=MyDecoder())."
        )
    required = [p for p in inspect.signature(module.forward).parameters.values() if p.default is p.empty]
    if len(required) not in (2, 3):
        raise UsageError(
            f"{type(module).__name__}.forward must take (head, relation) and return query vectors, "
            "or take (head, relation, tail) and return scores."
        )
    return QueryModule(module) if len(required) == 2 else ScoreModule(module)


def _shaped(result: object, shape: torch.Size) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != shape:
        found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise UsageError(f"The decoder module returned {found}, where shape {tuple(shape)} was expected.")
    return result
