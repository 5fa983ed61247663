"""Decoders: how a source entity, a relation and a target entity give a score.

Most decoders turn the source and relation into a query vector, and compare it with targets by a dot
product or a distance. Many targets then cost one matrix product. Complex vectors are interleaved:
real part, imaginary part, real part, and so on.
"""

from __future__ import annotations

import inspect

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from flink_gpu.compute.embeddings.config import CUSTOM_MODEL
from flink_gpu.errors import UsageError
from flink_gpu.kernels.precision import product_error

MIN_SQUARED_DISTANCE = 1e-12
_BROADCAST_ELEMENTS = 1 << 24


class Decoder:
    """The base of decoders that make a query vector."""

    name: str
    formula: str
    """The score as a NumPy expression of the vectors h, r and t. It goes into exports."""
    is_distance = False
    is_complex = False
    module: torch.nn.Module | None = None

    def relation_dim(self, dim: int) -> int:
        return dim

    def query(self, source: Tensor, relation: Tensor) -> Tensor:
        raise NotImplementedError

    def query_backward(
        self, source: Tensor, relation: Tensor, query: Tensor, d_query: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the source and the relation, given the query's."""
        raise NotImplementedError

    def score(self, source_QD: Tensor, relation_QD: Tensor, target_QD: Tensor) -> Tensor:
        """Score each row's own target."""
        query_QD = self.query(source_QD, relation_QD)
        if self.is_distance:
            return _negative_root((query_QD - target_QD).square().sum(-1))
        return (query_QD * target_QD).sum(-1)

    def score_targets(self, source_QD: Tensor, relation_QD: Tensor, targets_ND: Tensor) -> Tensor:
        """Score every row against every target."""
        query_QD = self.query(source_QD, relation_QD)
        return _negative_distances(query_QD, targets_ND) if self.is_distance else query_QD @ targets_ND.mT

    def score_relations(self, source_QD: Tensor, relations_RD: Tensor, target_QD: Tensor) -> Tensor:
        """Score every row's source and target against every relation."""
        return _score_grid(self, source_QD[:, None], relations_RD[None], target_QD[:, None])


class Dot(Decoder):
    name = "dot"
    formula = "(h * t).sum(-1)"

    def relation_dim(self, dim: int) -> int:
        return 0

    def query(self, source: Tensor, relation: Tensor) -> Tensor:
        return source

    def query_backward(
        self, source: Tensor, relation: Tensor, query: Tensor, d_query: Tensor
    ) -> tuple[Tensor, Tensor]:
        return d_query, torch.zeros_like(relation)


class DistMult(Decoder):
    name = "distmult"
    formula = "(h * r * t).sum(-1)"

    def query(self, source: Tensor, relation: Tensor) -> Tensor:
        return source * relation

    def query_backward(
        self, source: Tensor, relation: Tensor, query: Tensor, d_query: Tensor
    ) -> tuple[Tensor, Tensor]:
        return d_query * relation, d_query * source

    def score_relations(self, source_QD: Tensor, relations_RD: Tensor, target_QD: Tensor) -> Tensor:
        return (source_QD * target_QD) @ relations_RD.T


class ComplEx(Decoder):
    name = "complex"
    formula = "(h.view('complex64') * r.view('complex64') * t.view('complex64').conj()).real.sum(-1)"
    is_complex = True

    def query(self, source: Tensor, relation: Tensor) -> Tensor:
        return _real(_complex(source) * _complex(relation))

    def query_backward(
        self, source: Tensor, relation: Tensor, query: Tensor, d_query: Tensor
    ) -> tuple[Tensor, Tensor]:
        return _times_conjugate(d_query, relation), _times_conjugate(d_query, source)

    def score_relations(self, source_QD: Tensor, relations_RD: Tensor, target_QD: Tensor) -> Tensor:
        return _times_conjugate(target_QD, source_QD) @ relations_RD.T


class TransE(Decoder):
    name = "transe"
    formula = "-np.linalg.norm(h + r - t, axis=-1)"
    is_distance = True

    def query(self, source: Tensor, relation: Tensor) -> Tensor:
        return source + relation

    def query_backward(
        self, source: Tensor, relation: Tensor, query: Tensor, d_query: Tensor
    ) -> tuple[Tensor, Tensor]:
        return d_query, d_query.clone()

    def score_relations(self, source_QD: Tensor, relations_RD: Tensor, target_QD: Tensor) -> Tensor:
        return _negative_distances(target_QD - source_QD, relations_RD)


class RotatE(Decoder):
    """A relation is one angle for each complex number. The distance is Euclidean."""

    name = "rotate"
    formula = "-np.linalg.norm(h.view('complex64') * np.exp(1j * r) - t.view('complex64'), axis=-1)"
    is_distance = True
    is_complex = True

    def relation_dim(self, dim: int) -> int:
        return dim // 2

    def query(self, source: Tensor, relation: Tensor) -> Tensor:
        return _real(_complex(source) * _complex(_rotation(relation)))

    def query_backward(
        self, source: Tensor, relation: Tensor, query: Tensor, d_query: Tensor
    ) -> tuple[Tensor, Tensor]:
        d_angle = _times_conjugate(d_query, query)[..., 1::2].contiguous()
        return _times_conjugate(d_query, _rotation(relation)), d_angle

    def score_relations(self, source_QD: Tensor, relations_RD: Tensor, target_QD: Tensor) -> Tensor:
        norms_Q1 = (source_QD.square() + target_QD.square()).sum(-1, keepdim=True)
        products_QR = _times_conjugate(target_QD, source_QD) @ _rotation(relations_RD).T
        return _from_products(norms_Q1, products_QR)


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
        return _score_grid(self, source_QD[:, None], relation_QD[:, None], targets_ND[None])


BUILT_IN = {decoder.name: decoder for decoder in (ComplEx(), DistMult(), Dot(), TransE(), RotatE())}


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


def _score_grid(decoder: Decoder, *parts: Tensor) -> Tensor:
    """Score broadcast [rows, columns, D] arguments a few rows at a time, to bound the intermediates."""
    rows, columns, width = (max(part.shape[axis] for part in parts) for axis in range(3))
    stride = max(1, _BROADCAST_ELEMENTS // (columns * width))
    if stride >= rows:
        return decoder.score(*parts)
    tiles = []
    for start in range(0, rows, stride):
        tile = [part if len(part) == 1 else part[start : start + stride] for part in parts]
        if torch.is_grad_enabled():
            tiles.append(checkpoint(decoder.score, *tile, use_reentrant=False))
        else:
            tiles.append(decoder.score(*tile))
    return torch.cat(tiles)


def _shaped(result: object, shape: torch.Size) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != shape:
        found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise UsageError(f"The decoder module returned {found}, where shape {tuple(shape)} was expected.")
    return result


def _negative_distances(rows_QD: Tensor, columns_ND: Tensor) -> Tensor:
    norms_QN = rows_QD.square().sum(-1, keepdim=True) + columns_ND.square().sum(-1)
    return _from_products(norms_QN, rows_QD @ columns_ND.T)


def _from_products(norms: Tensor, products: Tensor) -> Tensor:
    """Minus the distances. One that is lost in the products' rounding would have noise for a gradient."""
    least = product_error(products) * norms.detach()
    return _negative_root(torch.maximum(torch.add(norms, products, alpha=-2), least))


def _negative_root(squares: Tensor) -> Tensor:
    return -squares.clamp_min(MIN_SQUARED_DISTANCE).sqrt()


def _complex(vectors: Tensor) -> Tensor:
    return torch.view_as_complex(vectors.unflatten(-1, (-1, 2)))


def _real(vectors: Tensor) -> Tensor:
    return torch.view_as_real(vectors).flatten(-2)


def _times_conjugate(left: Tensor, right: Tensor) -> Tensor:
    return _real(_complex(left) * _complex(right).conj())


def _rotation(angles: Tensor) -> Tensor:
    return torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(-2)
