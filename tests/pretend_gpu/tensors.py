"""Tensors on the pretend GPU are CPU tensors whose storage is marked."""

import threading
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

GPU = torch.device("cuda", 0)
_MAY_MIX = {
    "copy_",
    "_foreach_copy_",
    "view_as",
    "expand_as",
    "reshape_as",
    "_has_compatible_shallow_copy_type",
}
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "mv", "dot", "addmm"}


class _Thread(threading.local):
    may_wait = True
    in_call = False
    computing_on_gpu = False


this_thread = _Thread()


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.on_gpu = _is_gpu(device)

    @property
    def device(self):
        return GPU if self.on_gpu else torch.device("cpu")


def _is_gpu(device):
    return isinstance(device, int) or str(device).startswith("cuda")


def _holder(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def on_gpu(tensor):
    return getattr(_holder(tensor), "on_gpu", False)


def mark(result):
    for tensor in tensors_in(result):
        _holder(tensor).on_gpu = True
    return result


def mark_if_result(tensor):
    """Autograd saves a call's result before the call returns."""
    is_result = this_thread.computing_on_gpu and tensor.is_floating_point() and tensor.dim()
    return mark(tensor) if is_result else tensor


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [t for part in value for t in tensors_in(part)] if isinstance(value, (list, tuple)) else []


def note_wait(what):
    if not this_thread.may_wait:
        raise RuntimeError(f"{what} waits for the GPU, which is not permitted here")


@contextmanager
def setting(name, value):
    before = getattr(this_thread, name)
    setattr(this_thread, name, value)
    try:
        yield
    finally:
        setattr(this_thread, name, before)


class Placement(TorchFunctionMode):
    """Takes the device out of each call, checks the call as CUDA would, and marks its result."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in ("backward", "grad", "device", "_parse_to", "__set__", "__deepcopy__"):
            return _unchecked(name, function, args, kwargs)
        with setting("in_call", True):
            if name == "__get__":
                return _attribute(function, args[0])
            if name in ("to", "cuda", "cpu"):
                return _move(name, args, kwargs)
            return _call(name, function, args, kwargs)


def _unchecked(name, function, args, kwargs):
    result = function(*args, **kwargs)
    return mark(result) if name == "__deepcopy__" and on_gpu(args[0]) else result


def _attribute(getter, tensor):
    name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
    if not on_gpu(tensor):
        return value
    return {"device": GPU, "is_cuda": True, "is_cpu": False}.get(name, mark(value))


def _move(name, args, kwargs):
    tensor, copy, dtype = args[0], kwargs.pop("copy", False), None
    layout = kwargs.pop("memory_format", torch.preserve_format)
    to_gpu = name == "cuda"
    if name == "to":
        device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
        like = tensors_in(args[1:2])
        to_gpu = on_gpu(like[0]) if like else on_gpu(tensor) if device is None else _is_gpu(device)
    moves = to_gpu != on_gpu(tensor)
    if moves:
        note_wait("A copy between the host and the GPU")
    result = tensor.to(dtype or tensor.dtype, copy=copy or moves, memory_format=layout)
    return mark(result) if to_gpu else result


def _call(name, function, args, kwargs):
    given = tensors_in((args, kwargs))
    reads_gpu = any(map(on_gpu, given))
    kwargs.pop("pin_memory", None)
    if name == "pin_memory":
        return args[0].clone()
    if reads_gpu and name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    if reads_gpu and name in ("record_stream", "get_device"):
        return None if name == "record_stream" else 0
    if reads_gpu and name == "tolist":
        note_wait("tolist")
    if name in ("copy_", "__setitem__"):
        if name == "__setitem__":
            _check_index(*args)
        return function(*args, **kwargs)

    device = kwargs.get("device")
    to_gpu = reads_gpu if device is None else _is_gpu(device)
    if name.startswith("new_") or name.endswith("_like"):
        to_gpu = on_gpu(given[0]) if device is None else to_gpu
    elif name == "__getitem__":
        _check_index(*args)
    elif reads_gpu and device is None and name not in _MAY_MIX:
        _check_operands(name, given)
    if device is not None:
        kwargs["device"] = "cpu" if _is_gpu(device) else device
        if name in ("as_tensor", "asarray") and not (given and to_gpu == reads_gpu):
            result = function(*args, **kwargs).clone()
            return mark(result) if to_gpu else result
    if name in ("tensor", "as_tensor") and to_gpu and not reads_gpu:
        note_wait("A copy from the host")
    generator = kwargs.get("generator")
    if generator is not None and getattr(generator, "on_gpu", False) != to_gpu:
        raise RuntimeError(f"{name} got a generator of another device")
    if name == "bmm" and kwargs.pop("out_dtype", None):
        args = [part.float() for part in args]
    with setting("computing_on_gpu", to_gpu):
        result = function(*args, **kwargs)
    return mark(result) if to_gpu else result


def _check_operands(name, given):
    writes_first = (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
    if any(not on_gpu(t) and (t.dim() or (writes_first and t is given[0])) for t in given):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu")
    if name in _PRODUCTS and not given[0].is_floating_point():
        raise RuntimeError(f"{name} is not implemented for {given[0].dtype} on CUDA")


def _check_index(tensor, index, value=None):
    indices = [part for part in tensors_in(index) if part.dim()]
    if not on_gpu(tensor) and any(map(on_gpu, indices)):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
    if indices and isinstance(value, torch.Tensor) and value.dim() and on_gpu(value) != on_gpu(tensor):
        raise RuntimeError("Expected all tensors to be on the same device, but index_put_ got cuda:0 and cpu")


class Backward(TorchDispatchMode):
    """Marks the gradients, which autograd's engine computes without a call from Python."""

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = operator(*args, **(kwargs or {}))
        return result if this_thread.in_call else mark(result)
