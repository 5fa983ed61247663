"""What stands in for CUDA C++ and cuBLAS on the CPU."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np

from flink_gpu.kernels import nvrtc

SOURCE = nvrtc.source_path("sparse_update.cu")
KERNELS = re.findall(r"__global__ void (\w+)", SOURCE.read_text())


class HostBuild:
    """The CUDA source compiled for the CPU, with the interface of `nvrtc.NativeModule`."""

    def __init__(self, folder):
        includes = [f'#include "{path}"' for path in (Path(__file__).with_name("cuda_on_host.h"), SOURCE)]
        (folder / "host.cc").write_text("\n".join(includes + [f"EXPORT({name})" for name in KERNELS]))
        command = ["g++", "-std=c++20", "-shared", "-fPIC", "-pthread", "host.cc", "-o", "host.so"]
        subprocess.run(command, cwd=folder, check=True)
        self.library = ctypes.CDLL(str(folder / "host.so"))

    def launch(self, kernel, threads, *arguments):
        values = nvrtc.c_arguments(arguments)
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        getattr(self.library, f"launch_{kernel}")(ctypes.c_longlong(threads), addresses)


def column_major_sgemm(flip_a, flip_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
    """What cublasSgemm is documented to do, on host memory."""

    def view(pointer, rows, columns, leading):
        assert leading >= rows
        memory = np.ctypeslib.as_array(
            ctypes.cast(pointer, ctypes.POINTER(ctypes.c_float)), (columns, leading)
        )
        return memory.T[:rows]

    left = view(a, k, m, lda).T if flip_a else view(a, m, k, lda)
    right = view(b, n, k, ldb).T if flip_b else view(b, k, n, ldb)
    assert beta[0] == 0
    view(c, m, n, ldc)[:] = alpha[0] * left @ right
    return 0
