"""Loading a stage's function, and handing it arrays in the library that it expects."""

from __future__ import annotations

import inspect
import json
import sys
import threading
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from flink_gpu.errors import FlinkGpuError, FunctionError, SetupError, UsageError
from flink_gpu.runtime import blobs, memory
from flink_gpu.runtime.devices import Array, Device, is_tensor, to_host, to_tensor
from flink_gpu.worker.inference import Inference, is_module
from flink_gpu.worker.plan import Stage
from flink_gpu.worker.protocol import shortened
from flink_gpu.worker.session import CancelledError

_KEPT_INSTANCES = 8
# A job's subtasks may run one after another, and a worker is not told when the last has.
_IDLE_SECONDS = 10
_TURN_SECONDS = 0.1
_MOST_LINE = 1000
_PACKAGE = str(Path(__file__).parents[1])


class _Key(NamedTuple):
    identity: str
    device: Device
    job: str | None
    """None for an instance that serves any job."""


_instances: OrderedDict[_Key, Function] = OrderedDict()
_turns: WeakValueDictionary[str, Turns] = WeakValueDictionary()
_building = threading.Lock()
# Apart from building, which may take minutes while another worker waits for memory.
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
    turns: Turns | None
    inference: Inference | None
    sessions: int = 1
    """How many sessions use it now."""
    released_at: float = 0.0

    def release(self) -> None:
        with _keeping:
            self.sessions -= 1
            self.released_at = time.monotonic()


def in_library(array: Array, library: str, device: Device) -> Any:
    """View an array that is on `device` as torch, NumPy or CuPy sees it."""
    if library == "torch":
        return to_tensor(array)
    if device.kind != "cuda":
        return to_host(array)
    import cupy

    return cupy.from_dlpack(array)


def load_function(stage: Stage, device: Device, tables: Mapping[str, Any], job: str) -> Function:
    """The stage's function on `device`, until its `release`. A job's sessions share a class or a module."""
    key = _Key(_identity(stage), device, None if stage.trusted or stage.keep else job)
    with _building:
        with _keeping:
            function = _instances.get(key)
            # A generator's state lasts from one result to the next, and so long a turn could deadlock.
            if function is not None and not (function.sessions and is_generator(function.target)):
                _instances.move_to_end(key)
                function.sessions += 1
                return function
        _forget(lambda other, _: other.job not in (None, job))
        with blaming(f"Loading {stage.name}"):
            function, is_shared = _build(stage, key, tables)
        # A table is only leased while a session reads it.
        if is_shared and not tables:
            with _keeping:
                _instances[key] = function
                while len(_instances) > _KEPT_INSTANCES:
                    _instances.popitem(last=False)
        return function


def keeps_any() -> bool:
    return bool(_instances)


def forget_unused(device: Device | None = None) -> bool:
    """Drop the instances that no session uses, on one device or all. Say whether there were any."""
    return _forget(lambda key, _: device in (None, key.device))


def forget_ended_jobs() -> bool:
    """Drop the instances whose job has not used them for a while. Say whether there were any."""
    since = time.monotonic() - _IDLE_SECONDS
    return _forget(lambda key, function: key.job is not None and function.released_at < since)


def _forget(is_chosen: Callable[[_Key, Function], bool]) -> bool:
    with _keeping:
        keys = [key for key, function in _instances.items() if not function.sessions]
        dropped = [_instances.pop(key) for key in keys if is_chosen(key, _instances[key])]
    return bool(dropped)


def _identity(stage: Stage) -> str:
    digests = [blobs.digest_of(blob) for blob in (stage.pickled or b"", *stage.blobs.values())]
    return json.dumps(
        [stage.function, stage.constants, stage.library, digests, list(stage.blobs), stage.tables]
    )


def _build(stage: Stage, key: _Key, tables: Mapping[str, Any]) -> tuple[Function, bool]:
    """The function, and whether sessions may share it."""
    device = key.device
    target: Any
    target, pickled_constants = unpickle(stage.pickled) if stage.pickled else (None, {})
    if stage.function is not None:
        target = _resolve(str(stage.function))
    constants = {name: _place(value, stage, device) for name, value in pickled_constants.items()}
    given = {name: blobs.contents_of(blob) for name, blob in stage.blobs.items()}
    constants |= {**stage.constants, **given, **tables}

    is_class = inspect.isclass(target)
    if is_class:
        accepted = inspect.signature(target).parameters
        arguments = {
            name: constants.pop(name) for name in list(constants) if name in accepted or stage.is_pyflinks
        }
        if "device" in accepted:
            arguments.setdefault("device", device.torch)
        target = target(**arguments)
    if not callable(target):
        raise UsageError(f"{stage.name} is not callable. Give it a __call__ method.")
    if stage.trusted:
        return Function(target, constants, None, None), is_class and not stage.is_pyflinks
    if is_module(target):
        target = target.to(device.torch)
    is_shared = is_class or is_module(target) or stage.keep
    turns = (
        Turns(is_for_good=True) if is_shared else _turns.setdefault(key.identity, Turns(is_for_good=False))
    )
    function = Function(target, constants, turns, Inference(stage.name, target, constants))
    return function, is_shared


def is_generator(fn: Callable[..., Any]) -> bool:
    call = fn.__call__ if callable(fn) else None  # type: ignore[operator]
    return inspect.isgeneratorfunction(fn) or inspect.isgeneratorfunction(call)


def _place(value: Any, stage: Stage, device: Device) -> Any:
    """Numeric constants follow the function to its device."""
    if is_module(value):
        return value.to(device.torch)
    if not stage.is_on_host and isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return in_library(device.put(value), stage.library, device)
    if not stage.is_on_host and is_tensor(value):
        return in_library(value.detach().to(device.torch), stage.library, device)
    return value


def unpickle(pickled: blobs.Blob) -> Any:
    try:
        return blobs.unpack(pickled)
    except ModuleNotFoundError as missing:
        raise _missing_module(missing) from None


def _resolve(name: str) -> Any:
    try:
        return resolve_name(name)
    except ModuleNotFoundError as missing:
        raise _missing_module(missing) from None
    except (AttributeError, ValueError) as failure:
        raise UsageError(
            f"{name!r} names no function ({failure}). Write it as package.module:name."
        ) from None


def _missing_module(missing: ModuleNotFoundError) -> SetupError:
    return SetupError(
        f"The worker's Python, {sys.executable}, has no module {missing.name!r}. Ship it with "
        "python.files (t_env.add_python_file), or install it on every TaskManager."
    )


@contextmanager
def blaming(who: str) -> Iterator[None]:
    """Report what user code raises as a FunctionError with the user's own traceback."""
    try:
        yield
    except BaseException as failure:
        blame(who, failure)
        raise


def blame(who: str, failure: BaseException) -> None:
    """Raise a FunctionError, unless `failure` is one that the worker handles as it is."""
    if not (isinstance(failure, (FlinkGpuError, CancelledError)) or memory.is_out_of_memory(failure)):
        raise function_error(who, failure) from failure


def function_error(who: str, failure: BaseException) -> FunctionError:
    report = traceback.TracebackException.from_exception(failure)
    own = [frame for frame in report.stack if not frame.filename.startswith((_PACKAGE, "<frozen"))]
    own = [frame for frame in own if Path(frame.filename).name != "contextlib.py"]
    # A built-in has no frames of the user's, and then all of its own help.
    report.stack = traceback.StackSummary.from_list(own or list(report.stack))
    cause = f"{type(failure).__name__}: {failure}".strip().splitlines()[0]
    lines = "".join(shortened(part, _MOST_LINE * 4) for part in report.format())
    return FunctionError(f"{who} raised {shortened(cause, _MOST_LINE)}\n{lines.rstrip()}")
