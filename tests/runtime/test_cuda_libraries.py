"""What can be asked of the real CuPy and of torch's CUDA side without a card."""

import subprocess
import sys
import textwrap

import pytest
import torch

from flink_gpu.runtime import memory

pytestmark = pytest.mark.torch_internals


def run(program):
    """In a process of its own, since both libraries keep what they load."""
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True)


def test_cupy_loads_each_of_its_libraries_beside_torch():
    run("""
        import torch
        import cupy.random._generator_api, cupyx.scipy.sparse
        from cuda import pathfinder
        from cupy.cuda import cufft, thrust
        from cupy_backends.cuda.libs import cublas, curand, cusolver, cusparse, nvrtc

        for name in ("cublas", "cufft", "curand", "cusolver", "cusparse", "nvrtc"):
            pathfinder.load_nvidia_dynamic_lib(name)
        assert pathfinder.find_nvidia_header_directory("cudart")
        assert nvrtc.getVersion()[0] == int(torch.version.cuda.partition(".")[0])
    """)


def test_cupy_takes_torchs_pool_whenever_it_is_imported():
    run("""
        from flink_gpu.runtime import memory

        memory.share_pool_with_cupy()
        import cupy

        assert isinstance(cupy.cuda.get_allocator().__self__, cupy.cuda.PythonFunctionAllocator)
    """)


def test_the_libraries_own_errors_count_as_out_of_memory():
    run("""
        import cupy
        from cupy.cuda import cufft
        from cupy_backends.cuda.libs import cublas, curand, cusolver

        from flink_gpu.runtime.memory import is_out_of_memory

        assert is_out_of_memory(cupy.cuda.memory.OutOfMemoryError(1, 1))
        assert is_out_of_memory(cublas.CUBLASError(3)) and is_out_of_memory(cufft.CuFFTError(2))
        assert is_out_of_memory(curand.CURANDError(102)) and is_out_of_memory(cusolver.CUSOLVERError(2))
        assert not is_out_of_memory(cublas.CUBLASError(7))
    """)


@pytest.mark.parametrize(
    "message",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_so_do_those_that_torch_passes_on(message):
    assert memory.is_out_of_memory(RuntimeError(message))


def test_torch_has_the_private_functions_that_only_a_card_calls():
    assert callable(torch._C._host_emptyCache) and callable(torch._C._cuda_clearCublasWorkspaces)
    assert callable(torch.distributed.distributed_c10d._abort_process_group)
    assert callable(torch.distributed.ProcessGroup._get_backend)
