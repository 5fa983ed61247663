"""The little of CuPy that is needed: arrays that refuse to mix with the host's, and CuPy's own streams."""

import sys
import threading
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import numpy as np
import torch

from tests.pretend_gpu import streams
from tests.pretend_gpu.memory import Allocation, use
from tests.pretend_gpu.tensors import adopt, allocation_of

_this_thread = threading.local()


def _current_stream():
    """CuPy knows nothing of torch's current stream."""
    return getattr(_this_thread, "stream", None) or streams.default_stream()


@contextmanager
def _on_stream(stream):
    before, _this_thread.stream = getattr(_this_thread, "stream", None), stream
    try:
        yield stream
    finally:
        _this_thread.stream = before


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    __module__ = "cupy"
    __cuda_array_interface__ = None

    def __init__(self, values, allocation=None):
        self.values = np.asarray(values)
        self.allocation = allocation or Allocation(self.values.nbytes, _current_stream())

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return _lifted(getattr(ufunc, method))(*args, **kwargs)

    def __array_function__(self, function, _types, args, kwargs):
        return _lifted(function)(*args, **kwargs)

    def __dlpack__(self, stream):
        stream.wait_stream(_current_stream())
        with torch._C.DisableTorchFunction():
            return adopt(torch.from_numpy(self.values), self.allocation)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if callable(getattr(self.values, name)):
            return lambda *args, **kwargs: _lifted(getattr(np.ndarray, name))(self, *args, **kwargs)
        return _lifted(getattr)(self, name)

    def __getitem__(self, index):
        return _lifted(np.ndarray.__getitem__)(self, index)

    def __setitem__(self, index, value):
        use(_current_stream(), "CuPy's setitem", _allocations((index, value)), [self.allocation])
        self.values[_unwrap(index)] = _unwrap(value)

    def __len__(self):
        return len(self.values)

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __bool__(self):
        return bool(self.get())

    def get(self):
        use(_current_stream(), "CuPy's get", [self.allocation])
        _current_stream().synchronize()
        return self.values.copy()


def _arrays(value):
    if isinstance(value, (list, tuple)):
        return [array for part in value for array in _arrays(part)]
    return [value] if isinstance(value, Array) else []


def _allocations(value):
    return [array.allocation for array in _arrays(value)]


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, (list, tuple)):
        return type(value)(map(_unwrap, value))
    return value.values if isinstance(value, Array) else value


def _lifted(function):
    def call(*args, **kwargs):
        result = function(*_unwrap(args), **{name: _unwrap(value) for name, value in kwargs.items()})
        if not isinstance(result, (np.ndarray, np.generic)):
            return result
        given = _arrays([args, list(kwargs.values())])
        viewed = [array.allocation for array in given if np.may_share_memory(array.values, result)]
        result = Array(result, *viewed[:1])
        if not viewed or "out" in kwargs:
            use(_current_stream(), f"CuPy's {function.__name__}", _allocations(given), [result.allocation])
        return result

    return call


def _asarray(values):
    """A tensor arrives through `__cuda_array_interface__`, which does not wait for torch's stream."""
    if isinstance(values, torch.Tensor):
        assert allocation_of(values) is not None
        with torch._C.DisableTorchFunction():
            return Array(values.numpy(), allocation_of(values))
    return values if isinstance(values, Array) else Array(np.array(values))


def _from_dlpack(tensor):
    _current_stream().wait_stream(streams.current_stream(allocation_of(tensor).index))
    return _asarray(tensor)


def install():
    cupy = sys.modules["cupy"] = ModuleType("cupy")
    vars(cupy).update(__version__="pretend", ndarray=Array, from_dlpack=_from_dlpack, asarray=_asarray)
    cupy.ones = _lifted(np.ones)
    cupy.ElementwiseKernel = lambda *_: _lifted(np.square)
    cupy.random = SimpleNamespace(random=_lifted(np.random.random))
    cupy.cuda = SimpleNamespace(
        Device=streams.on_device,
        Stream=lambda non_blocking=False: _on_stream(
            streams.Stream() if non_blocking else streams.blocking_stream()
        ),
        ExternalStream=lambda handle, device=None: _on_stream(streams.with_handle(handle, device)),
        PythonFunctionAllocator=lambda allocate, free: SimpleNamespace(malloc=allocate),
        set_allocator=lambda _: None,
    )
    from_dlpack = torch.from_dlpack
    torch.from_dlpack = lambda x: (
        x.__dlpack__(streams.current_stream(x.allocation.index)) if isinstance(x, Array) else from_dlpack(x)
    )
