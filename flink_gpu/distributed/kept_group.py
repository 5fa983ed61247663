"""A Gloo group that stays connected after its gang, for the next gang of the same processes."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flink_gpu.distributed import torch_internals
from flink_gpu.distributed.peers import Peers

# A rank that makes one collective too many only finds out when the others hang up.
_FAREWELL_SECONDS = 0.25
# Routers drop a quiet connection after some minutes, and tell neither end.
_FRESH_SECONDS = 120


@dataclass(frozen=True)
class KeptGroup:
    name: str
    """The same in all of its processes, and new for each gang."""
    backend: Any
    timeout: float
    since: float = field(default_factory=time.monotonic)


_kept: list[KeptGroup] = []


def take() -> KeptGroup | None:
    """This process's group, which closes unless it is kept again."""
    group = _kept.pop() if _kept else None
    return group if group and time.monotonic() - group.since < _FRESH_SECONDS else None


def describe(group: KeptGroup | None, rank: int, size: int, timeout: float) -> list[Any] | None:
    """What a rank tells the others. None where the group does not suit its place in the new gang."""
    if group is None or (group.backend.rank(), group.backend.size(), group.timeout) != (rank, size, timeout):
        return None
    return [group.name, torch_internals.count_collectives(group.backend)]


def is_whole(members: Sequence[Mapping[str, Any]]) -> bool:
    """Whether all ranks have one group, and have made the same number of collectives in it."""
    return all(member["kept"] and member["kept"] == members[0]["kept"] for member in members)


class Farewell:
    """Finds out whether all ranks have come to their end. Make it before any of them can."""

    def __init__(self, peers: Peers) -> None:
        self._peers, self._done = peers, threading.Semaphore(0)
        peers.on("done", self._done.release)

    def keep(self, group: KeptGroup) -> None:
        self._peers.send(self._peers.others, "done")
        deadline = time.monotonic() + _FAREWELL_SECONDS
        if all(self._done.acquire(timeout=max(deadline - time.monotonic(), 0)) for _ in self._peers.others):
            _kept.append(group)
