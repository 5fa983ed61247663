"""Loading a stage's function, and handing it arrays in the library that it expects."""

from __future__ import annotations

import inspect
import json
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from flink_gpu.errors import FlinkGpuError, FunctionError, SetupError, UsageError
from flink_gpu.runtime import blobs, memory
from flink_gpu.runtime.devices import Array, Device, is_tensor, to_host, to_tensor
from flink_gpu.worker import instances
from flink_gpu.worker.inference import Inference, is_module
from flink_gpu.worker.instances import Function, InstanceKey, Turns
from flink_gpu.worker.plan import Stage
from flink_gpu.worker.protocol import shortened
from flink_gpu.worker.session import CancelledError

_MOST_LINE = 1000
_PACKAGE = str(Path(__file__).parents[1])


_turns: WeakValueDictionary[str, Turns] = WeakValueDictionary()
_building = threading.Lock()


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
    key = InstanceKey(_identity(stage), device, None if stage.trusted or stage.keep else job)
    with _building:
        if (function := instances.share(key)) is not None:
            return function
        instances.forget_other_jobs(job)
        with blaming(f"Loading {stage.name}"):
            function, is_shared = _build(stage, key, tables)
        # A table is only leased while a session reads it.
        if is_shared and not tables:
            instances.keep(key, function)
        return function


def _identity(stage: Stage) -> str:
    digests = [blobs.digest_of(blob) for blob in (stage.pickled or b"", *stage.blobs.values())]
    return json.dumps(
        [stage.function, stage.constants, stage.library, digests, list(stage.blobs), stage.tables]
    )


def _build(stage: Stage, key: InstanceKey, tables: Mapping[str, Any]) -> tuple[Function, bool]:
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
        return Function(target, constants, is_generator(target)), is_class and not stage.is_pyflinks
    if is_module(target):
        target = target.to(device.torch)
    is_shared = is_class or is_module(target) or stage.keep
    turns = (
        Turns(is_for_good=True) if is_shared else _turns.setdefault(key.identity, Turns(is_for_good=False))
    )
    function = Function(
        target, constants, is_generator(target), turns, Inference(stage.name, target, constants)
    )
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
