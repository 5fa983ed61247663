"""The pretend GPUs' driver and kernel launches."""

import ctypes
import functools
import tempfile
import threading
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
import wrapt

from tests.pretend_gpu import arrays, graphs, interpreter, memory, streams, tensors
from tests.pretend_gpu.streams import index_of, this_thread
from tests.support.host_cuda import HostBuild, column_major_sgemm

# Neither Triton's interpreter nor the host build expects several threads.
_launching = threading.Lock()


def install():
    _place_tensors()
    _replace_torch_cuda()
    _replace_libraries()
    arrays.install()
    wrapt.register_post_import_hook(_divide_buffers, "flink_gpu.compute.embeddings.partitioned.buffer")


def _divide_buffers(module):
    """Training reads some slots of a partition buffer while another stream fills a spare one."""
    create = module.PartitionBuffer.__init__

    def create_divided(buffer, *args, **kwargs):
        create(buffer, *args, **kwargs)
        for allocation in tensors.allocations_in(buffer.tables):
            allocation.is_divided = True

    module.PartitionBuffer.__init__ = create_divided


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
        if not (on_gpu := tensors.allocations_in(roots)):
            return run_backward(roots, gradients, *args, **kwargs)
        tensors.mark(gradients, on_gpu[0].index)
        with tensors.Placement(), tensors.Backward(on_gpu[0].index):
            return run_backward(roots, gradients, *args, **kwargs)

    threading.Thread._bootstrap_inner = placed(threading.Thread._bootstrap_inner)
    hooks.__init__ = set_hooks_placed
    torch.autocast.__init__ = lambda self, device_type, *args, **kwargs: autocast(
        self, "cpu", *args, **kwargs
    )
    torch.autograd._engine_run_backward = run_backward_placed
    torch.Generator = tensors.Generator
    tensors.Placement().__enter__()


def _properties(device=None):
    uuid = f"pretend-{index_of(device)}"
    return SimpleNamespace(name="pretend GPU", total_memory=memory.TOTAL, uuid=uuid, major=9, minor=0)


def _lock_pages(*_):
    streams.contexts.add(this_thread.device)
    return 0


def _replace_torch_cuda():
    answers = {
        "is_available": True,
        "device_count": streams.DEVICES,
        "get_device_capability": (9, 0),
        "is_bf16_supported": True,
        "current_blas_handle": 0,
        "cudart": SimpleNamespace(cudaHostRegister=_lock_pages, cudaHostUnregister=_lock_pages),
        **dict.fromkeys(["check_error", "manual_seed_all", "manual_seed"]),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    vars(torch.cuda).update(
        get_device_properties=_properties,
        current_device=lambda: this_thread.device,
        set_device=streams.set_device,
        device=streams.on_device,
        device_of=lambda tensor: streams.on_device(tensor.device),
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.on_stream,
        set_stream=streams.set_stream,
        current_stream=streams.current_stream,
        default_stream=streams.default_stream,
        synchronize=streams.synchronize,
        empty_cache=memory.empty_cache,
        mem_get_info=lambda device=None: (memory.free_bytes(index_of(device)), memory.TOTAL),
        memory_allocated=lambda device=None: memory.allocated[index_of(device)],
        memory_reserved=lambda device=None: int(memory.reserved[index_of(device)]),
        get_per_process_memory_fraction=lambda device=None: memory.fractions[index_of(device)],
        set_per_process_memory_fraction=lambda share, on=None: memory.fractions.__setitem__(
            index_of(on), share
        ),
        CUDAGraph=graphs.Graph,
        graph=graphs.capture,
        default_generators=(torch.default_generator,) * streams.DEVICES,
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
        set_sync_debug_mode=lambda mode: setattr(this_thread, "may_wait", mode != "error"),
        is_current_stream_capturing=lambda: this_thread.graph is not None,
    )
    torch.accelerator.current_stream = lambda device=None: streams.current_stream(device)
    torch._C._host_emptyCache = torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch.distributed.is_nccl_available = lambda: False


def _replace_libraries():
    from flink_gpu.kernels import nvrtc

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
                calls = ("cuInit", "cuDriverGetVersion", "cuThreadExchangeStreamCaptureMode")
                return SimpleNamespace(**dict.fromkeys(calls, lambda _: 0))
            if str(name).startswith("libcublas.so"):
                return SimpleNamespace(cublasSetMathMode=lambda *_: 0, cublasSgemm_v2=sgemm)
            return super().__new__(cls)

    def sgemm(_handle, *arguments):
        memory.use(streams.current_stream(), "sgemm")
        return column_major_sgemm(*arguments)

    ctypes.CDLL, nvrtc.NativeModule = Library, native
    interpreter.install(in_turn)
