"""The one way in which the benchmarks time calls."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

# BLAS threads spin after a call, and a JVM cleans up after a job. Neither should slow the next call.
_SETTLING_SECONDS = 0.1


class Timed(NamedTuple):
    seconds: float
    result: Any
    """What the last run returned."""


def timed(call: Callable[[], Any]) -> Timed:
    time.sleep(_SETTLING_SECONDS)
    started = time.perf_counter()
    result = call()
    return Timed(time.perf_counter() - started, result)


def medians(*calls: Callable[[], Any], runs: int) -> list[Timed]:
    """Each call's median wall time. All run once to warm up, and then take turns, `runs` times each."""
    _warm_up, *rounds = ([timed(call) for call in calls] for _ in range(runs + 1))
    return [
        Timed(statistics.median(run.seconds for run in own), own[-1].result)
        for own in zip(*rounds, strict=True)
    ]


def less_start_up(small: Callable[[], Any], large: Callable[[], Any], runs: int) -> float:
    """The median seconds of the `large` call, less those of the same call on next to nothing."""
    start_up, whole = medians(small, large, runs=runs)
    return whole.seconds - start_up.seconds
