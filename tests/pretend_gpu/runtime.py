"""The pretend GPU's driver, streams and kernel launches."""

import ctypes
import functools
import os
import tempfile
import threading
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.pretend_gpu import arrays, graphs, tensors
from tests.support.host_cuda import HostBuild, column_major_sgemm

_MEMORY = 8 << 30
_CARD = SimpleNamespace(name="pretend GPU", total_memory=_MEMORY, uuid="pretend", major=9, minor=0)
# Neither Triton's interpreter nor the host build expects several threads.
_launching = threading.Lock()


class Stream(torch.Stream):
    """Also an event. All work is done at once, so nothing waits."""

    cuda_stream = 0

    def __new__(cls, *_, **__):
        return super().__new__(cls, device="cpu")

    def __init__(self, *_, **__):
        pass

    def is_capturing(self):
        return torch.cuda.is_current_stream_capturing()

    def wait_stream(self, other):
        assert isinstance(other, Stream)

    wait_event = wait_stream

    def record_event(self):
        return Stream()

    def query(self):
        return True

    def synchronize(self):
        tensors.note_wait("synchronize")


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    _place_tensors()
    _replace_torch_cuda()
    _replace_libraries()
    arrays.install()


def _place_tensors():
    run_backward, autocast = torch.autograd._engine_run_backward, torch.autocast.__init__
    hooks = torch.autograd.graph.saved_tensors_hooks
    set_hooks = hooks.__init__

    def placed(function):
        def call(*args):
            with nullcontext() if torch._C._len_torch_function_stack() else tensors.Placement():
                return function(*args)

        return call

    def set_hooks_placed(self, pack, unpack):
        set_hooks(self, placed(lambda tensor: pack(tensors.mark_if_result(tensor))), placed(unpack))

    def run_backward_placed(roots, gradients, *args, **kwargs):
        if not any(map(tensors.on_gpu, tensors.tensors_in(roots))):
            return run_backward(roots, gradients, *args, **kwargs)
        with tensors.Placement(), tensors.Backward():
            return run_backward(roots, tensors.mark(gradients), *args, **kwargs)

    threading.Thread._bootstrap_inner = placed(threading.Thread._bootstrap_inner)
    hooks.__init__ = set_hooks_placed
    torch.autocast.__init__ = lambda self, device_type, *args, **kwargs: autocast(
        self, "cpu", *args, **kwargs
    )
    torch.autograd._engine_run_backward = run_backward_placed
    torch.Generator = tensors.Generator
    tensors.Placement().__enter__()


def _replace_torch_cuda():
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": _CARD,
        "get_device_capability": (9, 0),
        "is_bf16_supported": True,
        "mem_get_info": (_MEMORY, _MEMORY),
        "memory_allocated": 0,
        "memory_reserved": 0,
        "get_per_process_memory_fraction": 1.0,
        "current_blas_handle": 0,
        "current_stream": Stream(),
        "cudart": SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda _: 0),
        **dict.fromkeys(["device", "device_of", "stream"], nullcontext()),
        **dict.fromkeys(["set_device", "set_per_process_memory_fraction", "synchronize", "empty_cache"]),
        **dict.fromkeys(["check_error", "manual_seed_all", "manual_seed"]),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    vars(torch.cuda).update(
        Stream=Stream,
        CUDAGraph=graphs.Graph,
        graph=graphs.capture,
        default_generators=(torch.default_generator,),
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
        set_sync_debug_mode=lambda mode: setattr(tensors.this_thread, "may_wait", mode != "error"),
        is_current_stream_capturing=lambda: getattr(tensors.this_thread, "graph", None) is not None,
    )
    torch.accelerator.current_stream = torch.cuda.current_stream
    torch.distributed.is_nccl_available = lambda: False


def _replace_libraries():
    from triton.runtime.interpreter import GridExecutor

    from flink_gpu.kernels import embedding_step, nvrtc

    def in_turn(kernel):
        def locked(*args, **kwargs):
            with _launching:
                kernel(*args, **kwargs)

        return lambda *args, **kwargs: graphs.launch(locked, *args, **kwargs)

    @functools.cache
    def native(*_):
        with tempfile.TemporaryDirectory() as folder:
            return SimpleNamespace(launch=in_turn(HostBuild(Path(folder)).launch))

    class Library(ctypes.CDLL):
        def __new__(cls, name, *_, **__):
            if str(name).startswith("libcuda.so"):
                return SimpleNamespace(cuInit=lambda _: 0, cuDriverGetVersion=lambda _: 0)
            if str(name).startswith("libcublas.so"):
                return SimpleNamespace(cublasSetMathMode=lambda *_: 0, cublasSgemm_v2=sgemm)
            return super().__new__(cls)

    def sgemm(_handle, *arguments):
        return column_major_sgemm(*arguments)

    ctypes.CDLL, nvrtc.NativeModule = Library, native
    GridExecutor.__call__ = in_turn(GridExecutor.__call__)
    # The interpreter's time goes by the number of tiles, not their size.
    embedding_step._TILE_ELEMENTS = 1 << 15
