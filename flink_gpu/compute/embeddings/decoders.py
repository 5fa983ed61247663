"""Decoders: how a source entity, a relation and a target entity give a score.

Most decoders turn the source and relation into a query vector, and compare it with targets by a dot
product or a distance. Many targets then cost one matrix product. Complex vectors are interleaved:
real part, imaginary part, real part, and so on.

The settings read these classes, and the command's flags read the settings. So torch is imported where it
is used, and the command starts without it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor

MIN_SQUARED_DISTANCE = 1e-12
_BROADCAST_ELEMENTS = 1 << 24

BUILT_IN: dict[str, Decoder] = {}
"""The choices of the setting `model`."""


class Decoder:
    """The base of decoders that make a query vector. A new one needs `name`, `formula` and `query`."""

    name: str
    formula: str
    """The score as a NumPy expression of the vectors h, r and t. It goes into exports."""
    is_distance = False
    is_complex = False
    has_relations = True
    regularises_relations = True
    learning_rate_factor = 1
    fused_on: tuple[str, ...] = ()
    """The kinds of device whose kernel in `kernels/embedding_step*.py` knows this name."""
    module: torch.nn.Module | None = None

    def relation_dim(self, dim: int) -> int:
        return dim if self.has_relations else 0

    def query(self, source: Tensor, relation: Tensor) -> Tensor:
        raise NotImplementedError

    def query_backward(
        self, source: Tensor, relation: Tensor, query: Tensor, d_query: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the source and the relation, given the query's. An override spares autograd."""
        import torch

        with torch.enable_grad():
            inputs = source.detach().requires_grad_(), relation.detach().requires_grad_()
            found = torch.autograd.grad(self.query(*inputs), inputs, d_query, materialize_grads=True)
        return found[0], found[1].clone()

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
        return score_grid(self, source_QD[:, None], relations_RD[None], target_QD[:, None])


def built_in(decoder: type[Decoder]) -> type[Decoder]:
    BUILT_IN[decoder.name] = decoder()
    return decoder


@built_in
class ComplEx(Decoder):
    name = "complex"
    formula = "(h.view('complex64') * r.view('complex64') * t.view('complex64').conj()).real.sum(-1)"
    is_complex = True
    fused_on = ("cpu", "cuda")

    def query(self, source: Tensor, relation: Tensor) -> Tensor:
        return _real(_complex(source) * _complex(relation))

    def query_backward(
        self, source: Tensor, relation: Tensor, query: Tensor, d_query: Tensor
    ) -> tuple[Tensor, Tensor]:
        return _times_conjugate(d_query, relation), _times_conjugate(d_query, source)

    def score_relations(self, source_QD: Tensor, relations_RD: Tensor, target_QD: Tensor) -> Tensor:
        return _times_conjugate(target_QD, source_QD) @ relations_RD.T


@built_in
class DistMult(Decoder):
    name = "distmult"
    formula = "(h * r * t).sum(-1)"
    fused_on = ("cpu", "cuda")

    def query(self, source: Tensor, relation: Tensor) -> Tensor:
        return source * relation

    def query_backward(
        self, source: Tensor, relation: Tensor, query: Tensor, d_query: Tensor
    ) -> tuple[Tensor, Tensor]:
        return d_query * relation, d_query * source

    def score_relations(self, source_QD: Tensor, relations_RD: Tensor, target_QD: Tensor) -> Tensor:
        return (source_QD * target_QD) @ relations_RD.T


@built_in
class Dot(Decoder):
    name = "dot"
    formula = "(h * t).sum(-1)"
    has_relations = False
    fused_on = ("cpu", "cuda")

    def query(self, source: Tensor, relation: Tensor) -> Tensor:
        return source

    def query_backward(
        self, source: Tensor, relation: Tensor, query: Tensor, d_query: Tensor
    ) -> tuple[Tensor, Tensor]:
        return d_query, relation.new_zeros(relation.shape)


@built_in
class TransE(Decoder):
    name = "transe"
    formula = "-np.linalg.norm(h + r - t, axis=-1)"
    is_distance = True
    fused_on = ("cuda",)

    def query(self, source: Tensor, relation: Tensor) -> Tensor:
        return source + relation

    def query_backward(
        self, source: Tensor, relation: Tensor, query: Tensor, d_query: Tensor
    ) -> tuple[Tensor, Tensor]:
        return d_query, d_query.clone()

    def score_relations(self, source_QD: Tensor, relations_RD: Tensor, target_QD: Tensor) -> Tensor:
        return _negative_distances(target_QD - source_QD, relations_RD)


@built_in
class RotatE(Decoder):
    """A relation is one angle for each complex number. The distance is Euclidean."""

    name = "rotate"
    formula = "-np.linalg.norm(h.view('complex64') * np.exp(1j * r) - t.view('complex64'), axis=-1)"
    is_distance = True
    is_complex = True
    regularises_relations = False
    learning_rate_factor = 3
    fused_on = ("cuda",)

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


def score_grid(decoder: Decoder, *parts: Tensor) -> Tensor:
    """Score broadcast [rows, columns, D] arguments a few rows at a time, to bound the intermediates."""
    import torch
    from torch.utils.checkpoint import checkpoint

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


def _negative_distances(rows_QD: Tensor, columns_ND: Tensor) -> Tensor:
    norms_QN = rows_QD.square().sum(-1, keepdim=True) + columns_ND.square().sum(-1)
    return _from_products(norms_QN, rows_QD @ columns_ND.T)


def _from_products(norms: Tensor, products: Tensor) -> Tensor:
    """Minus the distances. One that is lost in the products' rounding would have noise for a gradient."""
    from flink_gpu.kernels.precision import product_error

    return _negative_root(norms.add(products, alpha=-2).maximum(product_error(products) * norms.detach()))


def _negative_root(squares: Tensor) -> Tensor:
    return -squares.clamp_min(MIN_SQUARED_DISTANCE).sqrt()


def _complex(vectors: Tensor) -> Tensor:
    import torch

    return torch.view_as_complex(vectors.unflatten(-1, (-1, 2)))


def _real(vectors: Tensor) -> Tensor:
    import torch

    return torch.view_as_real(vectors).flatten(-2)


def _times_conjugate(left: Tensor, right: Tensor) -> Tensor:
    return _real(_complex(left) * _complex(right).conj())


def _rotation(angles: Tensor) -> Tensor:
    import torch

    return torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(-2)
