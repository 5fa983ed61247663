"""Train on samples that a C++ library makes on the fly. None of them is stored.

    python examples/generate_and_train/train.py
    python examples/generate_and_train/train.py --sweep

Each row of a small table describes an object. CPU slots expand it into hundreds of simulated recordings,
while the workers learn to recover the object's pitch and damping from one recording. Needs a C++ compiler.
"""

import argparse
import ctypes
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import flink_gpu as gpu

LENGTH = 128
RECORDINGS_PER_OBJECT = 64
REPRESENTATIONS = {
    "waveform": lambda recordings: recordings,
    "spectrum": lambda recordings: np.abs(np.fft.rfft(recordings, 2 * LENGTH - 1)) / 8,
    "autocorrelation": lambda recordings: np.fft.irfft(np.abs(np.fft.rfft(recordings)) ** 2) / 16,
}


def compile_library() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "signals.so"
        source = Path(__file__).with_name("signals.cpp")
        subprocess.run(
            [os.environ.get("CXX", "c++"), "-O2", "-shared", "-fPIC", source, "-o", library], check=True
        )
        return library.read_bytes()


class Simulator:
    """Built once in each generator's process. The library arrives as bytes, so it needs no compiler."""

    def __init__(self, library: bytes, representation: str) -> None:
        descriptor = os.memfd_create("signals")
        os.write(descriptor, library)
        self.simulate = ctypes.CDLL(f"/proc/self/fd/{descriptor}").simulate
        floats = np.ctypeslib.ndpointer(np.float32, flags="C")
        self.simulate.argtypes = [ctypes.c_uint64, *[ctypes.c_float] * 2, *[ctypes.c_int] * 2, floats]
        self.simulate.restype = None
        self.represent = REPRESENTATIONS[representation]

    def __call__(self, seeds: np.ndarray, pitches: np.ndarray, dampings: np.ndarray) -> Iterator[dict]:
        for seed, pitch, damping in zip(seeds.tolist(), pitches.tolist(), dampings.tolist(), strict=True):
            recordings = np.empty((RECORDINGS_PER_OBJECT, LENGTH), np.float32)
            self.simulate(seed, pitch, damping, *recordings.shape, recordings)
            yield {
                "sample": self.represent(recordings),
                "target": np.tile([pitch, damping], (RECORDINGS_PER_OBJECT, 1)),
            }


def random_objects(t_env: Any, count: int) -> Any:
    pitch, damping = np.random.default_rng(0).random((2, count), np.float32)
    return gpu.from_arrow(t_env, pa.table({"seed": np.arange(count), "pitch": pitch, "damping": damping}))


def samples(objects: Any, library: bytes, representation: str) -> Any:
    return gpu.flat_map_batches(
        objects,
        Simulator,
        constants={"library": library, "representation": representation},
        inputs=["seed", "pitch", "damping"],
        outputs={"sample": "ARRAY<FLOAT>", "target": "ARRAY<FLOAT>"},
    )


def loop(ctx: Any) -> dict[str, float]:
    # Imported here, so that the generators' processes do without torch.
    import torch
    from torch import nn

    layers = [nn.Linear(LENGTH, 128), nn.GELU(), nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 2)]
    model = ctx.data_parallel(nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    recent_error = torch.tensor(0.25, device=ctx.device)
    for batch in ctx.batches(128, shuffle_buffer=8192):
        loss = nn.functional.l1_loss(model(batch["sample"]), batch["target"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        # Every sample is new, so the training loss is also the error on unseen recordings.
        recent_error.lerp_(loss.detach(), 0.05)
        ctx.log(error=recent_error)
    return {"error": recent_error.item(), "steps": ctx.step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--objects", type=int, default=4000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--representation", choices=REPRESENTATIONS, default="spectrum")
    parser.add_argument("--sweep", action="store_true", help="compare all representations")
    arguments = parser.parse_args()

    t_env = gpu.environment(parallelism=arguments.workers)
    objects, library = random_objects(t_env, arguments.objects), compile_library()
    if arguments.sweep:
        results = gpu.sweep(
            lambda trial: samples(objects, library, trial["representation"]),
            loop,
            {"representation": list(REPRESENTATIONS)},
            workers=arguments.workers,
        )
        print(gpu.to_arrow(results).select(["representation", "status", "error", "seconds"]).to_pandas())
    else:
        table = samples(objects, library, arguments.representation)
        result = gpu.train(table, loop, workers=arguments.workers)[0]
        print(f"Mean error after {result['steps']:,} steps: {result['error']:.3f} (guessing gives 0.25)")


if __name__ == "__main__":
    main()
