"""Print the seconds of a step of Wide & Deep and of DLRM, with TorchRec's fused tables on the CPU."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

from benchmarks.recommend import eager
from benchmarks.recommend.support import BATCH, MODELS, criteo, encoded, seconds_a_step, sizes


class FusedBags(nn.Module):
    """They apply Adagrad during the backward pass."""

    def __init__(self, counts: Sequence[int], dim: int) -> None:
        super().__init__()
        self._names, self._dim = [f"C{at}" for at in range(len(counts))], dim
        self._padded = -(-dim // 4) * 4  # Its kernels take no other widths.
        tables = [
            EmbeddingBagConfig(count, self._padded, name, feature_names=[name])
            for name, count in zip(self._names, counts, strict=True)
        ]
        self.bags = FusedEmbeddingBagCollection(
            tables, torch.optim.Adagrad, {"lr": 0.05}, device=torch.device("cpu")
        )

    def forward(self, ids_FB: Tensor) -> list[Tensor]:
        ids = KeyedJaggedTensor(self._names, ids_FB.flatten(), offsets=torch.arange(ids_FB.numel() + 1))
        vectors = self.bags(ids).values().unflatten(1, (-1, self._padded))
        return list(vectors[:, :, : self._dim].unbind(1))


def main() -> None:
    largest, steps = map(int, sys.argv[1:])
    counts = sizes(26, largest)
    batches = encoded(criteo(counts, steps * BATCH), len(counts), "cpu")
    sides = [(eager.trainer(model, counts, "cpu", FusedBags), batches) for model in MODELS]
    print(*seconds_a_step("cpu", False, *sides))


if __name__ == "__main__":
    main()
