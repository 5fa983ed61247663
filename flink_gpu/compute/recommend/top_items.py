"""Each user's best items under a factor model, leaving out those already seen."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from flink_gpu.compute.linalg.sparse import Csr
from flink_gpu.compute.linalg.threads import map_tiles
from flink_gpu.kernels.matmul import matmul

_TILE_SCORES = {"cpu": 1 << 21, "cuda": 1 << 26}
Ranked = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


def top_items(users: torch.Tensor, items: torch.Tensor, k: int, seen: Csr | None = None) -> Iterator[Ranked]:
    """Yield (user rows, item rows, dot products, ranks from 1) on the host, a tile of users at a time.

    `seen` has a row per user, whose entries name the items to leave out.
    """
    step = max(1, _TILE_SCORES[users.device.type] // len(items))

    def rank(start: int) -> Ranked:
        scores = matmul(users[start : start + step], items.T)
        if seen is not None:
            tile = seen[start : start + step].to(users.device)
            scores[tile.entry_rows(), tile.indices] = -math.inf
        best, chosen = (part.cpu() for part in scores.topk(min(k, len(items)), dim=1))
        user, place = (best > -math.inf).nonzero(as_tuple=True)
        return user + start, chosen[user, place], best[user, place], place + 1

    return map_tiles(rank, range(0, len(users), step), users.device)
