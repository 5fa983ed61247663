"""GraphSAGE, GCN and GAT layers.

Each is three steps: nodes make messages, a target pools its neighbours' messages into a weighted mean, and
the mean joins the target's own vector. Means merge, so a neighbourhood can be read one partition at a time.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import embedding_bag, leaky_relu

from flink_gpu.compute.embeddings.gnn.neighborhoods import Hop

# Stands for the log of zero, whose gradient would be NaN.
_NOTHING = -1e30
_ATTENTION_SLOPE = 0.2


class Pooled(NamedTuple):
    means_UHD: Tensor
    log_mass_UH: Tensor
    """The log of the weights' sum."""

    def merged(self, other: Pooled) -> Pooled:
        share_UH1 = (other.log_mass_UH - self.log_mass_UH).sigmoid().unsqueeze(-1)
        log_mass_UH = torch.logaddexp(self.log_mass_UH, other.log_mass_UH)
        return Pooled(self.means_UHD.lerp(other.means_UHD, share_UH1), log_mass_UH)


class Layer(torch.nn.Module):
    """`weight` maps the neighbours, and `own_weight`, if there is one, the node itself."""

    def __init__(self, inputs: int, outputs: int, *, has_own_weight: bool) -> None:
        super().__init__()
        self.weight = Parameter(torch.empty(inputs, outputs))
        self.own_weight = Parameter(torch.empty(inputs, outputs)) if has_own_weight else None
        self.bias = Parameter(torch.zeros(outputs))
        # A mean commutes with the matrix, so it is taken on the narrower side.
        self._maps_first = inputs > outputs
        self.message_dim = min(inputs, outputs)

    def forward(self, sources_SD: Tensor, degrees_S: Tensor, block: Hop) -> Tensor:
        targets = len(block.starts_U) - 1
        messages_SD, targets_UD = self.messages(sources_SD, degrees_S), sources_SD[:targets]
        # Each slice costs the backward pass a matrix as large as the sources.
        own_UD = targets_UD if messages_SD is sources_SD else messages_SD[:targets]
        pooled = self.pool(block, messages_SD, own_UD)
        return self.from_neighbors(pooled, own_UD, degrees_S[:targets]) + self.from_self(targets_UD)

    def messages(self, nodes_ND: Tensor, degrees_N: Tensor) -> Tensor:
        return nodes_ND @ self.weight if self._maps_first else nodes_ND

    def pool(self, block: Hop, messages_SD: Tensor, own_UD: Tensor) -> Pooled:
        """`own_UD` are the targets' own messages."""
        counts_U1 = block.counts().unsqueeze(1).to(messages_SD.dtype)
        means_UD = _sums(block, messages_SD) / counts_U1.clamp_min(1)
        return Pooled(means_UD.unsqueeze(1), counts_U1.log().clamp_min_(_NOTHING))

    def from_self(self, targets_UD: Tensor) -> Tensor:
        if self.own_weight is None:
            return self.bias.expand(len(targets_UD), -1)
        return self.bias.addmm(targets_UD, self.own_weight)

    def from_neighbors(self, pooled: Pooled, own_UD: Tensor, degrees_U: Tensor) -> Tensor:
        raise NotImplementedError

    def _mapped(self, means_UD: Tensor) -> Tensor:
        return means_UD if self._maps_first else means_UD @ self.weight


class GraphSage(Layer):
    """The mean aggregator of Hamilton, Ying and Leskovec (2017)."""

    def from_neighbors(self, pooled: Pooled, own_UD: Tensor, degrees_U: Tensor) -> Tensor:
        return self._mapped(_means_or_own(pooled, own_UD, degrees_U))


class Gcn(Layer):
    """Kipf and Welling (2017). Degrees are the whole graph's, so a sample estimates the full sum."""

    def messages(self, nodes_ND: Tensor, degrees_N: Tensor) -> Tensor:
        return super().messages(nodes_ND, degrees_N) * (degrees_N + 1).rsqrt().unsqueeze(1)

    def from_neighbors(self, pooled: Pooled, own_UD: Tensor, degrees_U: Tensor) -> Tensor:
        degrees_U1 = degrees_U.unsqueeze(1)
        sums_UD = own_UD.addcmul(_means_or_own(pooled, own_UD, degrees_U), degrees_U1)
        return self._mapped(sums_UD * (degrees_U1 + 1).rsqrt())


class Gat(Layer):
    """Veličković et al. (2018). Each head fills its share of the output, and a node attends to itself too."""

    def __init__(self, inputs: int, outputs: int, *, has_own_weight: bool, heads: int) -> None:
        super().__init__(inputs, outputs, has_own_weight=has_own_weight)
        self._heads, self.message_dim = heads, outputs
        self.source_attention = Parameter(torch.empty(heads, outputs // heads))
        self.target_attention = Parameter(torch.empty(heads, outputs // heads))

    def messages(self, nodes_ND: Tensor, degrees_N: Tensor) -> Tensor:
        return nodes_ND @ self.weight

    def pool(self, block: Hop, messages_SD: Tensor, own_UD: Tensor) -> Pooled:
        heads, targets_M, sources_M = self._heads, block.targets(), block.sources_M
        offers_SH = self._attention(messages_SD, self.source_attention)
        asks_UH = self._attention(own_UD, self.target_attention)
        logits_MH = leaky_relu(
            offers_SH.index_select(0, sources_M) + asks_UH.index_select(0, targets_M), _ATTENTION_SLOPE
        )
        peaks_UH = torch.full_like(asks_UH, _NOTHING).scatter_reduce_(
            0, targets_M.unsqueeze(1).expand_as(logits_MH), logits_MH.detach(), "amax"
        )
        shares_MH = (logits_MH - peaks_UH[targets_M]).exp()
        mass_UH = torch.zeros_like(asks_UH).index_add(0, targets_M, shares_MH)
        mass_UH = mass_UH + (block.counts() == 0).unsqueeze(1)
        # One bag for each head and target, so that no [M, D] matrix is made.
        head_H1 = torch.arange(heads, device=sources_M.device).unsqueeze(1)
        sums = embedding_bag(
            (sources_M * heads + head_H1).flatten(),
            messages_SD.unflatten(1, (heads, -1)).flatten(0, 1),
            (block.starts_U[:-1] + head_H1 * len(sources_M)).flatten(),
            mode="sum",
            per_sample_weights=shares_MH.T.flatten(),
        )
        sums_UHD = sums.unflatten(0, (heads, len(own_UD))).transpose(0, 1)
        return Pooled(sums_UHD / mass_UH.unsqueeze(-1), mass_UH.log() + peaks_UH)

    def from_neighbors(self, pooled: Pooled, own_UD: Tensor, degrees_U: Tensor) -> Tensor:
        logits_UH = self._attention(own_UD, self.source_attention + self.target_attention)
        itself = Pooled(own_UD.unflatten(1, (self._heads, -1)), leaky_relu(logits_UH, _ATTENTION_SLOPE))
        return pooled.merged(itself).means_UHD.flatten(1)

    def _attention(self, messages_ND: Tensor, vectors_HD: Tensor) -> Tensor:
        return (messages_ND.unflatten(1, (self._heads, -1)) * vectors_HD).sum(-1)


def _means_or_own(pooled: Pooled, own_UD: Tensor, degrees_U: Tensor) -> Tensor:
    """A node whose neighbours are all out of sight, as in a partition buffer, stands in for them."""
    is_cut_off_U1 = (pooled.log_mass_UH < 0) & (degrees_U > 0).unsqueeze(1)
    return own_UD.where(is_cut_off_U1, pooled.means_UHD.squeeze(1))


def _sums(block: Hop, messages_SD: Tensor) -> Tensor:
    return embedding_bag(block.sources_M, messages_SD, block.starts_U[:-1], mode="sum")
