"""The baselines: plain torch, with one sparse EmbeddingBag for each feature."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from benchmarks.recommend.support import DENSE, DIM


def mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(
        *[part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU(True))][:-1]
    )


class Bags(nn.Module):
    def __init__(self, counts: Sequence[int], dim: int) -> None:
        super().__init__()
        self.bags = nn.ModuleList(
            nn.EmbeddingBag.from_pretrained(0.01 * torch.randn(count, dim), False, mode="sum", sparse=True)
            for count in counts
        )

    def forward(self, ids_FB: Tensor) -> list[Tensor]:
        offsets = torch.arange(ids_FB.shape[1], device=ids_FB.device)
        return [bag(ids, offsets) for bag, ids in zip(self.bags, ids_FB, strict=True)]


class WideDeep(nn.Module):
    """A feature's wide weight is a last column of its vector, which saves a second bag."""

    def __init__(self, counts: Sequence[int], bags: type[nn.Module]) -> None:
        super().__init__()
        self.tables = bags(counts, DIM + 1)
        self.deep, self.linear = mlp(len(DENSE) + DIM * len(counts), 256, 128, 1), nn.Linear(len(DENSE), 1)

    def forward(self, dense: Tensor, ids_FB: Tensor) -> Tensor:
        deep, wide = zip(*(vectors.split([DIM, 1], dim=1) for vectors in self.tables(ids_FB)), strict=True)
        logits = self.deep(torch.cat([dense, *deep], dim=1)) + self.linear(dense)
        return logits[:, 0] + torch.cat(wide, dim=1).sum(1)


class DLRM(nn.Module):
    def __init__(self, counts: Sequence[int], bags: type[nn.Module]) -> None:
        super().__init__()
        self.tables = bags(counts, DIM)
        self.register_buffer("pairs", torch.tril_indices(len(counts) + 1, len(counts) + 1, -1))
        self.bottom, self.top = mlp(len(DENSE), 64, DIM), mlp(DIM + self.pairs.shape[1] + 1, 256, 128, 1)

    def forward(self, dense: Tensor, ids_FB: Tensor) -> Tensor:
        summary = self.bottom(dense).relu()
        vectors = torch.stack([summary.float(), *self.tables(ids_FB)], dim=1)
        products = torch.bmm(vectors, vectors.mT)[:, self.pairs[0], self.pairs[1]]
        # One more column makes the 351 products of 27 vectors a width that multiplies fast.
        return self.top(torch.cat([summary, products, torch.zeros_like(summary[:, :1])], dim=1))[:, 0]


def sparse_optimizer(tables: Bags) -> torch.optim.Optimizer:
    torch.sparse.check_sparse_tensor_invariants.disable()
    return torch.optim.Adagrad(tables.parameters(), 0.05)


def trainer(
    name: str, counts: Sequence[int], device: str, bags: type[nn.Module] = Bags
) -> Callable[[tuple[Tensor, Tensor, Tensor]], None]:
    """A step on (dense, ids by feature, labels), with the same optimizers and precision as ours."""
    model = {"wide_deep": WideDeep, "dlrm": DLRM}[name](counts, bags).to(device)
    others = [each for key, each in model.named_parameters() if not key.startswith("tables")]
    optimizers = [torch.optim.Adam(others, fused=True)]
    optimizers += [sparse_optimizer(model.tables)] if bags is Bags else []

    def step(batch: tuple[Tensor, Tensor, Tensor]) -> None:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = model(*batch[:2])
        nn.functional.binary_cross_entropy_with_logits(logits.float(), batch[2]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step
