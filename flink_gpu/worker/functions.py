"""Loading a stage's function, and handing it arrays in the library that it expects."""

from __future__ import annotations

import hashlib
import inspect
import json
import pickle
import sys
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from flink_gpu.errors import FlinkGpuError, FunctionError, SetupError, UsageError
from flink_gpu.runtime import memory
from flink_gpu.runtime.devices import Array, Device, is_tensor, to_host, to_tensor
from flink_gpu.worker.context import CancelledError
from flink_gpu.worker.plan import Stage

_KEPT_INSTANCES = 8
_PACKAGE = str(Path(__file__).parents[1])

_instances: OrderedDict[tuple[str, Device], Function] = OrderedDict()
_building = threading.Lock()
# Apart from building, which may take minutes while another worker waits for memory.
_keeping = threading.Lock()


@dataclass
class Function:
    """A callable that is ready on one device."""

    target: Callable[..., Any]
    constants: Mapping[str, Any]
    library: str
    device: Device
    # Subtasks share an instance, whose class need not expect threads.
    lock: AbstractContextManager[Any] = field(default_factory=nullcontext)
    is_module: bool = False
    sessions: int = 0
    """How many sessions use it now."""

    def running(self) -> AbstractContextManager[Any]:
        return sys.modules["torch"].no_grad() if self.is_module else self.lock

    def release(self) -> None:
        with _keeping:
            self.sessions -= 1


def in_library(array: Array, library: str, device: Device) -> Any:
    """View an array that is on `device` as torch, NumPy or CuPy sees it."""
    if library == "torch":
        return to_tensor(array)
    if device.kind != "cuda":
        return to_host(array)
    import cupy

    return cupy.from_dlpack(array)


def is_module(value: object) -> bool:
    return "torch.nn" in sys.modules and isinstance(value, getattr(sys.modules["torch.nn"], "Module", ()))


def load_function(stage: Stage, device: Device, tables: Mapping[str, Any]) -> Function:
    """The stage's function on `device`, until its `release`. A class or a module is built once a worker."""
    key = (_identity(stage), device)
    with _building:
        with _keeping:
            if (function := _instances.get(key)) is not None:
                _instances.move_to_end(key)
                function.sessions += 1
                return function
        with blaming(f"Loading {stage.name}"):
            function, is_instance = _build(stage, device, tables)
        function.sessions = 1
        # A table is only leased while a session reads it.
        if is_instance and not tables:
            with _keeping:
                _instances[key] = function
                while len(_instances) > _KEPT_INSTANCES:
                    _instances.popitem(last=False)
        return function


def keeps_any() -> bool:
    return bool(_instances)


def forget_unused(device: Device | None = None) -> bool:
    """Drop the instances that no session uses, on one device or all. Say whether there were any."""
    with _keeping:
        unused = [key for key, kept in _instances.items() if not kept.sessions and device in (None, key[1])]
        for key in unused:
            del _instances[key]
    return bool(unused)


def _identity(stage: Stage) -> str:
    digest = hashlib.sha256(json.dumps([stage.function, stage.constants, stage.library]).encode())
    for blob in (stage.pickled or b"", *stage.blobs.values()):
        digest.update(len(blob).to_bytes(8) + blob)
    return digest.hexdigest() + repr((list(stage.blobs), stage.tables))


def _build(stage: Stage, device: Device, tables: Mapping[str, Any]) -> tuple[Function, bool]:
    target: Any
    target, pickled_constants = unpickle(stage.pickled) if stage.pickled else (None, {})
    if stage.function is not None:
        target = _resolve(stage.function)
    constants = {name: _place(value, stage.library, device) for name, value in pickled_constants.items()}
    constants |= {**stage.constants, **stage.blobs, **tables}

    is_class = inspect.isclass(target)
    if is_class:
        accepted = inspect.signature(target).parameters
        arguments = {name: constants.pop(name) for name in list(constants) if name in accepted}
        if "device" in accepted:
            arguments.setdefault("device", device.torch)
        target = target(**arguments)
    if not callable(target):
        raise UsageError(f"{stage.name} is not callable. Give it a __call__ method.")
    if is_module(target):
        target = target.to(device.torch).eval()
        return Function(target, constants, stage.library, device, is_module=True), True
    lock = threading.Lock() if is_class and not stage.trusted else nullcontext()
    return Function(target, constants, stage.library, device, lock), is_class


def _place(value: Any, library: str, device: Device) -> Any:
    """Numeric constants follow the function to its device."""
    if is_module(value):
        return value.to(device.torch)
    if library != "arrow" and isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return in_library(device.put(value), library, device)
    if library != "arrow" and is_tensor(value):
        tensor = value.detach().to(device.torch)
        return in_library(tensor, library, device)
    return value


def unpickle(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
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
    return FunctionError(f"{who} raised {cause}\n{''.join(report.format()).rstrip()}")
