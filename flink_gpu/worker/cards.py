"""One memory account for each card, over all of a supervisor's workers on it. Theirs is `account.py`."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

from flink_gpu.worker.child import Child
from flink_gpu.worker.protocol import Header


async def answer(asking: Child, request: Header, children: Iterable[Child]) -> int | bool:
    """Settle a worker's `claim` for room in its cache, or its request to `reclaim` memory."""
    others = [child for child in children if child.card == asking.card and child is not asking]
    others = [child for child in others if child.listening and child.obituary is None]
    # Those that have been idle longest give way first.
    others.sort(key=lambda child: (bool(child.leases), child.idle_since))
    if request["type"] == "claim":
        return await _claim(asking, others, request["wanted"], request["budget"])
    if request["everything"]:
        return any(await asyncio.gather(*(other.shrink(0, is_urgent=True) for other in others)))
    for other in others:
        if await other.shrink(other.cached // 2 if other.leases else 0, is_urgent=True):
            return True
    return False


async def _claim(asking: Child, others: list[Child], wanted: int, budget: int) -> int:
    """How many of the `wanted` bytes the worker may cache, where the card's workers share `budget`."""
    if any(other.clears_card for other in others) and not asking.clears_card:
        return 0

    def excess() -> int:
        return max(wanted + sum(other.cached for other in others) - budget, 0)

    for other in others:
        if excess() and other.cached and not other.leases:
            await other.shrink(max(other.cached - excess(), 0), is_urgent=False)
    allowed = max(wanted - excess(), 0)
    asking.cached = max(asking.cached, allowed)
    return allowed
