"""How many ranks a gang has where the caller does not say."""

from __future__ import annotations

import time
from weakref import WeakKeyDictionary

from flink_gpu.errors import JobError
from flink_gpu.operators.bridge import Bridge
from flink_gpu.operators.flow import Placement
from flink_gpu.runtime.discovery import has_driver
from flink_gpu.worker import plan

_CARD_COUNTER = "cards."
# TaskManagers come and go.
_SURVEY_SECONDS = 300

_surveys: WeakKeyDictionary[Bridge, dict[tuple[object, ...], tuple[int, float]]] = WeakKeyDictionary()


def default_workers(bridge: Bridge, placement: Placement) -> int:
    """A rank for each GPU, up to the parallelism. Ranks that share a card only take turns on it."""
    options, parallelism = bridge.options(), bridge.parallelism()
    request, simulated = placement.device or options["gpu.device"], options["gpu.testing.simulated-gpus"]
    is_on_cpu = request == "cpu" or (request == "auto" and placement.stay_on_cpu)
    if parallelism == 1 or is_on_cpu or (bridge.java.isEmbedded() and not (simulated or has_driver())):
        return parallelism
    known, question = _surveys.setdefault(bridge, {}), (request, parallelism, simulated)
    if question not in known or time.monotonic() > known[question][1]:
        known[question] = _count_gpus(bridge, request, parallelism), time.monotonic() + _SURVEY_SECONDS
    return min(known[question][0] or parallelism, parallelism)


def _count_gpus(bridge: Bridge, request: str, subtasks: int) -> int:
    """Ask the TaskManagers, with a job that reads nothing. The workers that it starts then serve the gang."""
    session = {
        "name": "GPU[find GPUs]",
        "source": {"kind": "empty", "columns": []},
        "sink": plan.ring(plan.RECEIPT),
        "worker": {"device": request},
    }
    rows = bridge.jvm.operators.Sessions.read(bridge.java.tickets(subtasks), bridge.spec(session))
    timeout = round(1e3 * bridge.options()["gpu.gang.slot-timeout"])
    try:
        bridge.run(rows, "find GPUs", {"slot.request.timeout": f"{timeout} ms"})
    except JobError as failure:
        if "NoResourceAvailableException" not in str(failure):
            raise
        return 0  # The gang will say how many slots are missing.
    return sum(name.startswith(_CARD_COUNTER) for name in bridge.last_report)
