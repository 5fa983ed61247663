"""Running the user's torch modules for inference, wherever a function has them.

Modules that a function holds are found when it is loaded. A hook of torch's finds those that it builds or
imports later, as they are called.
"""

from __future__ import annotations

import gc
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import wrapt

from flink_gpu.errors import UsageError
from flink_gpu.runtime.devices import is_tensor
from flink_gpu.worker import user_code

warnings.filterwarnings("ignore", message=r"Using `torch.compile\(module\)` when there are global hooks")


class _ModuleCall(threading.local):
    """The call of a user's function that is under way on this thread."""

    inference: Inference | None = None
    outermost: object = None
    undo: ExitStack | None = None


_call = _ModuleCall()
_with_keyword_hook: WeakSet[Any] = WeakSet()


class Inference:
    """One function's modules. Each is put in evaluation mode once, so the function may undo that."""

    def __init__(self, name: str, *held: object) -> None:
        self._name = name
        self._parameter_types: WeakKeyDictionary[Any, Sequence[Any] | None] = WeakKeyDictionary()
        for module in _modules_in(held) if _has_modules() else ():
            self._adopt(module)
            # torch's process-wide hooks are not shown keyword arguments.
            if module not in _with_keyword_hook:
                _with_keyword_hook.add(module)
                with suppress(RuntimeError):  # TorchScript takes no hooks.
                    module.register_forward_pre_hook(_convert_keywords, with_kwargs=True)

    def run(self, step: Callable[[], Any]) -> Any:
        """Call the function, without gradients from the point where it is known to have a module."""
        _call.inference, _call.outermost = self, None
        try:
            if self._parameter_types:
                _stop_gradients()
            return step()
        finally:
            _call.inference = None
            if _call.undo is not None:
                _call.undo.close()
                _call.undo = None

    def before_forward(self, module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if module not in self._parameter_types:
            self._adopt(module)
            _stop_gradients()
        if _call.outermost is not None:
            return None  # What layers hand to one another is the model's own business.
        _call.outermost = module
        return tuple(self.converted(module, argument) for argument in arguments)

    def converted(self, module: Any, argument: Any) -> Any:
        """A float tensor in the type of the module's parameters, or of its first if they differ."""
        if not (is_tensor(argument) and argument.is_floating_point()):
            return argument
        if (types := self._parameter_types[module]) is None:
            floating = (each.dtype for each in module.parameters() if each.is_floating_point())
            types = self._parameter_types[module] = list(dict.fromkeys(floating))
        return argument.to(types[0]) if types and argument.dtype not in types else argument

    def _adopt(self, module: Any) -> None:
        refuse_training_graph(module, f"The exported program in {self._name}")
        with suppress(NotImplementedError):  # An exported program keeps the mode that it was made in.
            module.eval()
        for part in module.modules():
            part.training = False
            self._parameter_types.setdefault(part, None)


class _Hooks:
    """They are process-wide and slow each layer a little, so they only exist while a function is loaded."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._handles: list[Any] = []
        self._registry: Any = None
        wrapt.register_post_import_hook(self._on_import, "torch.nn.modules.module")

    def __enter__(self) -> None:
        self._update(1)

    def __exit__(self, *_: object) -> None:
        self._update(-1)

    def _on_import(self, registry: ModuleType) -> None:
        self._registry = registry
        self._update(0)

    def _update(self, change: int) -> None:
        with self._lock:
            self._users += change
            if self._users and not self._handles and self._registry is not None:
                self._handles = [
                    self._registry.register_module_forward_pre_hook(_before_forward),
                    self._registry.register_module_forward_hook(_after_forward, always_call=True),
                ]
            while self._handles and not self._users:
                self._handles.pop().remove()


def is_module(value: object) -> bool:
    return _has_modules() and isinstance(value, sys.modules["torch.nn"].Module)


def refuse_training_graph(module: Any, subject: str) -> None:
    """An exported graph has its dropout and batch statistics fixed, and `eval` cannot turn them off."""
    graph_module = getattr(sys.modules.get("torch.fx"), "GraphModule", ())
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, graph_module) else ():
            if node.op == "call_function" and _is_for_training(node, part):
                raise UsageError(
                    f"{subject} was exported in training mode: its {node.target} would change the results. "
                    "Call model.eval(), and export it again."
                )


def _is_for_training(node: Any, root: Any) -> bool:
    operation = str(node.target)
    if not any(word in operation for word in ("drop", "norm", "attention", "rnn", "lstm", "gru", "rrelu")):
        return operation in ("aten.bernoulli.p", "aten.bernoulli_.float")
    given: dict[str, Any] = {}
    with suppress(AttributeError, RuntimeError):  # A traced call need not have one signature.
        given = node.normalized_arguments(root, normalize_to_only_use_kwargs=True).kwargs
    is_on = any(given.get(switch) is True for switch in ("train", "training", "use_input_stats"))
    if "norm" in operation:
        # A layer without running statistics uses the batch's in either mode.
        return is_on and given.get("running_mean") is not None
    return bool(given.get("dropout_p")) or (is_on and given.get("p", given.get("dropout")) != 0)


def _has_modules() -> bool:
    # Another thread may be halfway through importing torch.
    return hasattr(sys.modules.get("torch.nn"), "Module")


def _modules_in(roots: Sequence[object]) -> Iterator[Any]:
    """The outermost modules that `roots` refer to: in attributes, collections, closures or named globals."""
    module_type = sys.modules["torch.nn"].Module
    pending, seen = list(roots), set()
    while pending:
        value = pending.pop()
        if id(value) in seen or not gc.is_tracked(value):
            continue
        seen.add(id(value))
        kind = type(value)
        if issubclass(kind, module_type):
            yield value
        elif kind is FunctionType:
            pending += _held_by(value)
        elif issubclass(kind, type):
            pending += vars(value).values() if _is_own(value) else ()
        elif not issubclass(kind, (ModuleType, FrameType)):
            pending += gc.get_referents(value)


def _held_by(function: Any) -> list[object]:
    held = [function.__closure__, function.__defaults__, function.__kwdefaults__]
    if _is_own(function):
        held += [function.__globals__.get(name) for name in _names_in(function.__code__)]
    return held


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _names_in(constant)


def _is_own(definition: Any) -> bool:
    """Whether it is the user's. Following a library's globals would reach the whole process."""
    module = getattr(definition, "__module__", None)
    return module in (None, "__main__") or module not in sys.modules or user_code.is_users(module)


def _stop_gradients() -> None:
    if _call.undo is None:
        _call.undo = ExitStack()
        _call.undo.enter_context(sys.modules["torch"].no_grad())


def _before_forward(module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if sys.modules["torch"].compiler.is_compiling() or _call.inference is None:
        return None
    return _call.inference.before_forward(module, arguments)


def _convert_keywords(
    module: Any, arguments: Any, keywords: dict[str, Any]
) -> tuple[Any, dict[str, Any]] | None:
    is_compiling = sys.modules["torch"].compiler.is_compiling()
    if is_compiling or _call.inference is None or _call.outermost is not module:
        return None
    return arguments, {name: _call.inference.converted(module, value) for name, value in keywords.items()}


def _after_forward(module: Any, _arguments: object, _result: object) -> None:
    if not sys.modules["torch"].compiler.is_compiling() and _call.outermost is module:
        _call.outermost = None


hooks = _Hooks()
