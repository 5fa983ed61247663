"""CUDA graphs on the pretend GPU: a capture changes nothing, and a replay runs no Python of the step's."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.pretend_gpu.memory import use
from tests.pretend_gpu.streams import current_stream, on_stream, setting, synchronize, this_thread
from tests.pretend_gpu.tensors import allocations_in, on_gpu, tensors_in

_WAITING = (
    "_local_scalar_dense",
    "item",
    "equal",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique",
    "unique",
)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls, self._before = [], {}

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator._schema.name.removeprefix("aten::")
        with torch._C.DisableTorchFunction():
            by_mask = name.startswith("index") and any(t.dtype == torch.bool for t in tensors_in(args[1:2]))
            unsized = operator is torch.ops.aten.repeat_interleave.Tensor and not kwargs.get("output_size")
            if (name.startswith(_WAITING) or by_mask or unsized) and on_gpu(args[0]):
                current_stream().synchronize(name)
            if operator.is_view or name.startswith("profiler"):
                return operator(*args, **kwargs)
            return self.record(operator, args, kwargs)

    def record(self, function, args, kwargs):
        for tensor in tensors_in((args, kwargs)):
            storage = tensor.untyped_storage()
            self._before.setdefault(storage.data_ptr(), (storage, storage.clone()))
        result = function(*args, **kwargs)
        self._calls.append((function, args, kwargs, result))
        return result

    def undo(self):
        with torch._C.DisableTorchFunction():
            for storage, contents in self._before.values():
                storage.copy_(contents)
        self._before.clear()

    @torch.no_grad()
    def replay(self):
        use(current_stream(), "A graph's replay")
        with torch._C.DisableTorchFunction():
            for function, args, kwargs, recorded in self._calls:
                for place, value in zip(
                    tensors_in(recorded), tensors_in(function(*args, **kwargs)), strict=True
                ):
                    place.data.copy_(value)


@contextmanager
def capture(graph, stream=None, **_options):
    synchronize()
    try:
        with on_stream(stream), setting("graph", graph), setting("may_wait", False), graph:
            yield
    finally:
        graph.undo()
        synchronize()  # A capture runs nothing, so none of its work is left to race with.


def launch(kernel, *args, **kwargs):
    """Run a kernel that is not torch's, as part of the graph that is being captured, if any."""
    tensors = tensors_in((args, kwargs))
    if not all(map(on_gpu, tensors)):
        raise ValueError("A kernel got a tensor that is on the host.")
    if any(each.index != this_thread.device for each in allocations_in(tensors)):
        raise ValueError("A kernel got a tensor that is not on the thread's current device.")
    # Which arguments it writes is not known, so all count as read.
    use(current_stream(), "A kernel", allocations_in(tensors))
    graph = this_thread.graph
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        kernel(*args, **kwargs) if graph is None else graph.record(kernel, args, kwargs)
