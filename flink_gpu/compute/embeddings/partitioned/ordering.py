"""The order in which an epoch visits buckets, and the partitions that are in the buffer meanwhile."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

Bucket = tuple[int, int]


class PartitionShare(NamedTuple):
    """Part `turn` of `turns`, of the edges between the hubs and one partition."""

    partition: int
    turn: int
    turns: int


class Visit(NamedTuple):
    """The partitions that a rank holds for a while, in ascending order, and the buckets that it trains."""

    partitions: tuple[int, ...]
    buckets: tuple[Bucket, ...]
    shares: tuple[PartitionShare, ...] = ()


def schedule(partitions: int, capacity: int, ranks: int, seed: int) -> list[list[Visit]]:
    """An epoch's rounds, each with a visit for every rank. Every bucket is in exactly one visit.

    The visits of a round share no partition. `seed` renames the partitions and deals the buckets.
    """
    assert capacity >= min(2, partitions)
    random = np.random.default_rng(seed)
    if ranks == 1:
        held = [[state] for state in furthest_ahead(beta_pairs(partitions, capacity), capacity)]
    else:
        held = _tournament(partitions, capacity, ranks)
    names = random.permutation(partitions).tolist()
    states = [tuple(sorted(names[p] for p in state)) for states in held for state in states]
    visits = list(map(Visit, states, _deal(states, random)))
    return [visits[at : at + ranks] for at in range(0, len(visits), ranks)]


def beta_pairs(partitions: int, capacity: int) -> Iterator[Bucket]:
    """Every pair of partitions, in the BETA order of Marius (Mohoney et al., 2021).

    All but one of the buffer's partitions stay while every later partition passes through the last place.
    """
    waiting = list(range(partitions))
    while waiting:
        staying, waiting = waiting[: max(capacity - 1, 1)], waiting[max(capacity - 1, 1) :]
        yield from itertools.combinations_with_replacement(staying, 2)
        yield from ((fixed, passing) for passing in waiting for fixed in staying)
        # The last one to pass is still there, so it is the first to stay.
        waiting.reverse()


def furthest_ahead(pairs: Iterable[Bucket], capacity: int) -> list[frozenset[int]]:
    """The buffer's contents between swaps, where the partition needed furthest ahead is evicted (Belady)."""
    pairs = list(pairs)
    uses: dict[int, deque[int]] = defaultdict(deque)
    for at, pair in enumerate(pairs):
        for partition in set(pair):
            uses[partition].append(at)
    states, held = [], set[int]()
    for pair in pairs:
        for partition in sorted(set(pair) - held):
            if len(held) == capacity:
                states.append(frozenset(held))
                held.remove(max(sorted(held - set(pair)), key=lambda p: uses[p][0] if uses[p] else math.inf))
            held.add(partition)
        for partition in set(pair):
            uses[partition].popleft()
    return [*states, frozenset(held)]


def _tournament(partitions: int, capacity: int, ranks: int) -> list[list[frozenset[int]]]:
    """Groups of partitions meet in pairs, as teams in a league do, and each rank hosts one pair at a time."""
    size = max(1, min(capacity // 2, partitions // (2 * ranks)))
    count = math.ceil(partitions / size)
    groups = [frozenset(range(first, partitions, count)) for first in range(count)]
    waiting = deque(groups[a] | groups[b] for a, b in _fixtures(count))
    rounds = [[frozenset[int]()] * ranks]
    while waiting:
        chosen: list[frozenset[int]] = []
        passed_over: list[frozenset[int]] = []
        while waiting and len(chosen) < ranks and len(passed_over) < count:
            pair = waiting.popleft()
            (chosen if all(map(pair.isdisjoint, chosen)) else passed_over).append(pair)
        waiting.extendleft(reversed(passed_over))
        chosen += [frozenset()] * (ranks - len(chosen))
        # A rank keeps what it holds, where it can.
        seated = []
        for before in rounds[-1]:
            seated.append(max(chosen, key=lambda pair: len(pair & before)))
            chosen.remove(seated[-1])
        rounds.append(seated)
    return rounds[1:]


def _fixtures(teams: int) -> list[tuple[int, int]]:
    """Every pair, by the circle method: each run of `teams // 2` pairs is disjoint."""
    if teams == 1:
        return [(0, 0)]
    turning = teams - 1 + teams % 2
    return [
        ((day + seat) % turning, (day - seat) % turning if seat else turning)
        for day in range(turning)
        for seat in range(teams % 2, (turning + 1) // 2)
    ]


def _deal(states: Sequence[tuple[int, ...]], random: np.random.Generator) -> list[tuple[Bucket, ...]]:
    """Give each bucket to a random state that holds both of its partitions.

    Training it at its first chance would leave later states little work to hide their swaps behind.
    """
    count = 1 + max(max(state, default=0) for state in states)
    chances, owners = np.zeros((count, count)), np.zeros((count, count), np.int64)
    for at, state in enumerate(states):
        square = np.ix_(np.array(state, np.int64), np.array(state, np.int64))
        chances[square] += 1
        is_taken = random.random((len(state), len(state))) * chances[square] < 1
        owners[square] = np.where(is_taken, at, owners[square])
    dealt: list[list[Bucket]] = [[] for _ in states]
    for bucket, owner in enumerate(owners.ravel().tolist()):
        dealt[owner].append(divmod(bucket, count))
    return list(map(tuple, dealt))
