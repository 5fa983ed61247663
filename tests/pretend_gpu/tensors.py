"""Tensors on a pretend GPU are CPU tensors whose storage has an `Allocation`."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretend_gpu.memory import Allocation, use
from tests.pretend_gpu.streams import contexts, current_stream, index_of, setting, this_thread

_MAY_MIX = {
    "copy_",
    "_foreach_copy_",
    "view_as",
    "expand_as",
    "reshape_as",
    "_has_compatible_shallow_copy_type",
}
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "linear"}
_WAITING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("nonzero", "masked_select", "bincount", "unique", "unique_consecutive", "coalesce"),
}
_IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "or", "and", "xor")}
_WITHOUT_A_KERNEL = {"requires_grad_", "detach_", "set_", "squeeze_", "unsqueeze_"}


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.index = index_of(device)

    @property
    def device(self):
        return torch.device("cpu") if self.index is None else torch.device("cuda", self.index)


def _holder(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def allocation_of(tensor):
    return getattr(_holder(tensor), "allocation", None)


def allocations_in(value):
    return [each for each in map(allocation_of, tensors_in(value)) if each is not None]


def on_gpu(tensor):
    return allocation_of(tensor) is not None


def mark(result, index):
    """Put the tensors that are on no GPU yet on this one, and return their new allocations."""
    made = []
    for holder in map(_holder, tensors_in(result)):
        if not hasattr(holder, "allocation"):
            size = holder.nbytes() if isinstance(holder, torch.UntypedStorage) else 0
            holder.allocation = Allocation(size, current_stream(index))
            made.append(holder.allocation)
    return made


def adopt(tensor, allocation):
    _holder(tensor).allocation = allocation
    return tensor


def mark_if_result(tensor):
    """Autograd saves a call's result before the call returns."""
    if this_thread.computing_on is not None and tensor.is_floating_point() and tensor.dim():
        mark(tensor, this_thread.computing_on)
    return tensor


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [t for part in value for t in tensors_in(part)] if isinstance(value, (list, tuple)) else []


def rounded_to_tf32(tensor):
    """cuBLAS rounds each factor to the nearest value with a mantissa of 10 bits."""
    if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.float32 or tensor.is_sparse_csr:
        return tensor
    exact = tensor.detach().contiguous()
    rounded = (
        ((exact.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32).where(exact.isfinite(), exact)
    )
    return tensor + (rounded - exact) if tensor.requires_grad else rounded


class Placement(TorchFunctionMode):
    """Takes the device out of each call, checks the call as CUDA would, and marks its result."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in ("backward", "grad", "device", "_parse_to", "__set__", "__deepcopy__"):
            return _unchecked(name, function, args, kwargs)
        if name == "__get__":
            return _attribute(function, args[0])
        with setting("in_call", True):
            if name in ("to", "cuda", "cpu"):
                return _move(name, args, kwargs)
            return _call(name, function, args, kwargs)


def _unchecked(name, function, args, kwargs):
    result = function(*args, **kwargs)
    if name == "__deepcopy__" and on_gpu(args[0]):
        mark(result, allocation_of(args[0]).index)
    return result


def _attribute(getter, tensor):
    name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
    if name == "shape" or (own := allocation_of(tensor)) is None:
        return value
    if name in ("device", "is_cuda", "is_cpu"):
        return torch.device("cuda", own.index) if name == "device" else name == "is_cuda"
    mark(value, own.index)
    return value


def _copied(source, target, non_blocking):
    """Queue a copy between two allocations, of which one is None where it is the host's."""
    stream = current_stream((target or source).index)
    if (source is None or target is None) and this_thread.graph is not None:
        raise RuntimeError("A copy between the host and the GPU waits, which is not permitted here")
    use(stream, "A copy", [source] if source else [], [target] if target else [])
    if (source is None or target is None) and not non_blocking:
        stream.synchronize("A copy between the host and the GPU")


def _move(name, args, kwargs):
    tensor, copy, dtype = args[0], kwargs.pop("copy", False), None
    layout = kwargs.pop("memory_format", torch.preserve_format)
    source = allocation_of(tensor)
    here = source and source.index
    there = None if name == "cpu" else index_of(args[1] if name == "cuda" and args[1:] else None)
    non_blocking = kwargs.get("non_blocking", False)
    if name == "to":
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args[1:], **kwargs)
        if like := tensors_in(args[1:2]):
            there = allocation_of(like[0]) and allocation_of(like[0]).index
        else:
            there = here if device is None else index_of(device)
    result = tensor.to(dtype or tensor.dtype, copy=copy or here != there, memory_format=layout)
    made = [] if there is None else mark(result, there)
    if made or here != there:
        _copied(source, made[0] if made else None, non_blocking)
    return result


def _call(name, function, args, kwargs):
    given = tensors_in((args, kwargs))
    reads = allocations_in(given)
    here = reads[0].index if reads else None
    if kwargs.pop("pin_memory", None) or name == "pin_memory":
        contexts.add(this_thread.device)
        if name == "pin_memory":
            return args[0].clone()
    if reads and name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    if reads and name in ("record_stream", "get_device"):
        return reads[0].recorded.add(args[1].key) if name == "record_stream" else here
    if reads and name in ("copy_", "__setitem__"):
        return _write_into(name, function, args, kwargs)

    device = kwargs.get("device")
    there = here if device is None else index_of(device)
    if name.startswith("new_") or name.endswith("_like"):
        there = allocation_of(given[0]) and allocation_of(given[0]).index if device is None else there
        reads = []
    elif name == "__getitem__":
        _check_index(*args)
    elif reads and device is None and name not in _MAY_MIX:
        _check_operands(name, given, reads)
    if there is None and not reads and (device is None or "generator" not in kwargs):
        _check_generator(name, kwargs, None)
        return function(*args, **kwargs)
    if device is not None:
        kwargs["device"] = device if there is None else "cpu"
    if name in ("tensor", "as_tensor", "asarray") and here != there:
        result = function(*args, **kwargs).clone()
        made = [None] if there is None else mark(result, there)
        _copied(reads[0] if reads else None, made[0], False)
        return result
    _check_generator(name, kwargs, there)
    operands = _as_tensor_cores_read(name, args, kwargs) if name in _PRODUCTS else args
    with setting("computing_on", there):
        result = function(*operands, **kwargs)
    if there is not None:
        _queue(name, args, kwargs, reads, mark(result, there), current_stream(there))
    return result


def _writes_first(name):
    return (name.endswith("_") and not name.endswith("__")) or name in _IN_PLACE


def _queue(name, args, kwargs, reads, made, stream):
    """Account for a call's kernel. A view, or a question about a shape, has none."""
    if name in _WITHOUT_A_KERNEL or "empty" in name:
        return
    changed = allocations_in((args[:1] if _writes_first(name) else (), kwargs.get("out")))
    waits = name in _WAITING or (name == "__getitem__" and _by_mask(args[1]))
    waits |= name == "repeat_interleave" and not kwargs.get("output_size") and len(reads) != len(args) - 1
    if made or changed or waits:
        use(stream, name, reads, made + changed)
    if waits:
        stream.synchronize(name)


def _by_mask(index):
    return any(part.dtype == torch.bool for part in tensors_in(index))


def _write_into(name, function, args, kwargs):
    if name == "__setitem__":
        _check_index(*args)
    result = function(*args, **kwargs)
    target, source = allocation_of(args[0]), args[1] if name == "copy_" else args[2]
    if target is None or (isinstance(source, torch.Tensor) and source.dim() and not on_gpu(source)):
        non_blocking = kwargs.get("non_blocking") or (name == "copy_" and args[2:] == (True,))
        _copied(allocation_of(source), target, non_blocking)
    else:
        use(current_stream(target.index), name, allocations_in(args[1:]), [target])
    return result


def _as_tensor_cores_read(name, args, kwargs):
    if kwargs.pop("out_dtype", None):
        return [part.float() for part in args]
    if name in ("mv", "dot") or torch.backends.cuda.matmul.fp32_precision != "tf32":
        return args
    factors = (1, 2) if name in ("addmm", "baddbmm") else (0, 1)
    return [rounded_to_tf32(part) if at in factors else part for at, part in enumerate(args)]


def _check_generator(name, kwargs, index):
    generator = kwargs.get("generator")
    if generator is not None and (getattr(generator, "index", None) is None) != (index is None):
        raise RuntimeError(f"{name} got a generator of another device")


def _check_operands(name, given, reads):
    if len(reads) < len(given) and any(
        not on_gpu(t) and (t.dim() or (_writes_first(name) and t is given[0])) for t in given
    ):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda and cpu")
    if any(each.index != reads[0].index for each in reads):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cuda:1")
    if name in _PRODUCTS and not given[0].is_floating_point():
        raise RuntimeError(f"{name} is not implemented for {given[0].dtype} on CUDA")


def _check_index(tensor, index, value=None):
    indices = [part for part in tensors_in(index) if part.dim()]
    if not on_gpu(tensor) and any(map(on_gpu, indices)):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
    if indices and isinstance(value, torch.Tensor) and value.dim() and on_gpu(value) != on_gpu(tensor):
        raise RuntimeError("Expected all tensors to be on the same device, but index_put_ got cuda and cpu")


class Backward(TorchDispatchMode):
    """Marks the gradients, which autograd's engine computes without a call from Python."""

    def __init__(self, index):
        super().__init__()
        self._index = index

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = operator(*args, **(kwargs or {}))
        if not this_thread.in_call and (made := mark(result, self._index)):
            use(current_stream(self._index), operator.__name__, allocations_in(args), made)
        return result
