"""The little of CuPy that the package uses: NumPy arrays that refuse to mix with the host's."""

import sys
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import numpy as np
import torch

from tests.pretend_gpu.tensors import mark, on_gpu


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    __module__ = "cupy"
    __cuda_array_interface__ = None

    def __init__(self, values):
        self.values = np.asarray(values)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return _lifted(getattr(ufunc, method))(*args, **kwargs)

    def __array_function__(self, function, _types, args, kwargs):
        return _lifted(function)(*args, **kwargs)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.values, name)
        return _lifted(found) if callable(found) else _wrap(found)

    def __getitem__(self, index):
        return _wrap(self.values[_unwrap(index)])

    def __setitem__(self, index, value):
        self.values[_unwrap(index)] = _unwrap(value)

    def __len__(self):
        return len(self.values)

    def __float__(self):
        return float(self.values)

    def __int__(self):
        return int(self.values)

    def __bool__(self):
        return bool(self.values)

    def get(self):
        return self.values.copy()


def _wrap(value):
    return Array(value) if isinstance(value, (np.ndarray, np.generic)) else value


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, (list, tuple)):
        return type(value)(map(_unwrap, value))
    return value.values if isinstance(value, Array) else value


def _lifted(function):
    return lambda *args, **kwargs: _wrap(
        function(*_unwrap(args), **{k: _unwrap(v) for k, v in kwargs.items()})
    )


def _from_tensor(tensor):
    assert on_gpu(tensor)
    with torch._C.DisableTorchFunction():
        return Array(tensor.numpy())


def install():
    cupy = sys.modules["cupy"] = ModuleType("cupy")
    cupy.ndarray, cupy.from_dlpack = Array, _from_tensor
    cupy.asarray = lambda values: values if isinstance(values, Array) else Array(np.array(values))
    cupy.ones = _lifted(np.ones)
    cupy.cuda = SimpleNamespace(
        Device=nullcontext, ExternalStream=lambda *_: nullcontext(), set_allocator=lambda _: None
    )
    from_dlpack = torch.from_dlpack
    torch.from_dlpack = lambda x: mark(torch.from_numpy(x.values)) if isinstance(x, Array) else from_dlpack(x)
