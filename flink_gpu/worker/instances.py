"""The loaded functions that a worker keeps, and how sessions share them."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flink_gpu.runtime.devices import Device
from flink_gpu.worker.inference import Inference

_KEPT_INSTANCES = 8
# A job's subtasks may run one after another, and a worker is not told when the last has.
_IDLE_SECONDS = 10
_TURN_SECONDS = 0.1


class InstanceKey(NamedTuple):
    identity: str
    device: Device
    job: str | None
    """None for an instance that serves any job."""


_instances: OrderedDict[InstanceKey, Function] = OrderedDict()
# Not held while building, which may take minutes while another worker waits for memory.
_keeping = threading.Lock()


@dataclass
class Turns:
    """Lets one session at a time call a function and take its result, where they would disturb one another.

    Sessions share an instance. They also share the modules that a plain function uses, so it runs alone
    until a result shows that it is not one of its own buffers.
    """

    is_for_good: bool
    are_needed: bool = True
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def wait(self, check_cancelled: Callable[[], None]) -> bool:
        """Whether this thread now has the turn, which it must `end`."""
        while self.are_needed:
            if self._lock.acquire(timeout=_TURN_SECONDS):
                if self.are_needed:
                    return True
                self._lock.release()
            check_cancelled()
        return False

    def note(self, keeps_result: bool) -> None:
        self.is_for_good |= keeps_result
        self.are_needed = self.is_for_good

    def end(self) -> None:
        self._lock.release()


@dataclass
class Function:
    """A callable that is ready on one device. A built-in has neither `turns` nor `inference`."""

    target: Callable[..., Any]
    constants: Mapping[str, Any]
    is_generator: bool
    turns: Turns | None = None
    inference: Inference | None = None
    sessions: int = 1
    """How many sessions use it now."""
    released_at: float = 0.0

    def release(self) -> None:
        with _keeping:
            self.sessions -= 1
            self.released_at = time.monotonic()


def share(key: InstanceKey) -> Function | None:
    """The kept instance, if it can serve one more session."""
    with _keeping:
        function = _instances.get(key)
        # A generator's state lasts from one result to the next, and so long a turn could deadlock.
        if function is None or (function.sessions and function.is_generator):
            return None
        _instances.move_to_end(key)
        function.sessions += 1
        return function


def keep(key: InstanceKey, function: Function) -> None:
    with _keeping:
        _instances[key] = function
        while len(_instances) > _KEPT_INSTANCES:
            _instances.popitem(last=False)


def keeps_any() -> bool:
    return bool(_instances)


def forget_unused(device: Device | None = None) -> bool:
    """Drop the instances that no session uses, on one device or all. Say whether there were any."""
    return _forget(lambda key, _: device in (None, key.device))


def forget_other_jobs(job: str) -> None:
    _forget(lambda key, _: key.job not in (None, job))


def forget_ended_jobs() -> bool:
    """Drop the instances whose job has not used them for a while. Say whether there were any."""
    since = time.monotonic() - _IDLE_SECONDS
    return _forget(lambda key, function: key.job is not None and function.released_at < since)


def _forget(is_chosen: Callable[[InstanceKey, Function], bool]) -> bool:
    with _keeping:
        keys = [key for key, function in _instances.items() if not function.sessions]
        dropped = [_instances.pop(key) for key in keys if is_chosen(key, _instances[key])]
    return bool(dropped)
