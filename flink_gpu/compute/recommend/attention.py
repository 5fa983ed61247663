"""Turning the vectors of a history into two, by what bears on the row's own value (Zhou and others, 2018).

Shapes: B rows, T places of a history, D values in a vector.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from flink_gpu.compute.recommend.lookups import Embedded
from flink_gpu.compute.recommend.specs import History

# Cosines lie between -1 and 1, so they need a factor before a softmax can single out one place.
_SHARPNESS = 5.0


def names_of(history: History) -> tuple[str, str]:
    """The names of its weighted mean, and of that mean's product with the row's own vector."""
    return history.name, f"{history.name}*{history.of}"


def filled_places(fullness_B: Tensor, length: int) -> Tensor:
    return torch.arange(length, device=fullness_B.device) < (fullness_B[:, None] * length).round()


def inside(network: nn.Module) -> nn.Module:
    return network.network if isinstance(network, Attending) else network


class Attending(nn.Module):
    """Gives `network` two vectors for each history, in place of its places."""

    def __init__(self, network: nn.Module, histories: Sequence[History], dims: Sequence[int]) -> None:
        super().__init__()
        self.network, self._histories = network, tuple(histories)
        self.attentions = nn.ModuleList(map(_Attention, (each.length for each in histories), dims))
        self._places = {name for history in histories for name in history.places}

    def forward(self, dense_BN: Tensor, embedded: Embedded) -> Tensor:
        added: dict[str, Tensor] = {}
        fullness = dense_BN[:, -len(self._histories) :].unbind(1)
        for history, attention, fullness_B in zip(self._histories, self.attentions, fullness, strict=True):
            own_BD, values_BTD = embedded.stack([history.of])[:, 0], embedded.stack(history.places)
            vectors = attention(own_BD, values_BTD, filled_places(fullness_B, history.length))
            added |= zip(names_of(history), vectors, strict=True)
        names, packs = [], []
        for listed, vectors_BFD in embedded.packs.items():
            kept = [at for at, name in enumerate(listed) if name not in self._places]
            more = [name for name, vectors in added.items() if vectors.shape[1] == vectors_BFD.shape[2]]
            # The places are the last of a pack's single values, and its lists follow them.
            split = next((count for count, at in enumerate(kept) if at != count), len(kept))
            parts = [vectors_BFD[:, :split], vectors_BFD[:, len(listed) - len(kept) + split :]]
            names.append((*(listed[at] for at in kept), *more))
            packs.append(torch.cat([*parts, *(added[name][:, None] for name in more)], dim=1))
        return self.network(dense_BN, Embedded(names, packs))


class _Attention(nn.Module):
    """It favours values that are like the row's own, and learns by how much, and what their age counts."""

    def __init__(self, length: int, dim: int) -> None:
        super().__init__()
        self.emphasis, self.by_place = nn.Parameter(torch.zeros(dim)), nn.Parameter(torch.zeros(length))

    def forward(self, own_BD: Tensor, values_BTD: Tensor, is_filled_BT: Tensor) -> tuple[Tensor, Tensor]:
        own_BD, directions_BTD = _direction(own_BD), _direction(values_BTD)
        likeness_BT = (directions_BTD * (own_BD * (1 + self.emphasis))[:, None]).sum(2)
        logits_BT = (_SHARPNESS * (likeness_BT + self.by_place)).masked_fill(~is_filled_BT, -1e4)
        shares_BT1 = (logits_BT.softmax(1) * is_filled_BT)[:, :, None]
        return (shares_BT1 * values_BTD).sum(1), (shares_BT1 * directions_BTD).sum(1) * own_BD


def _direction(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-4).rsqrt()
