"""What training gets out of the device: how busy a CNN keeps it, and how large a batch offload allows.

    python -m benchmarks.training_device [--device cuda] [--cap-gb 16] [--quick]

The targets apply to a GPU. The CPU has no memory cap and no kernels to time, so there this reports the
share of time that the loop does not wait for a batch, and the cost of offload at one batch size.
"""

from __future__ import annotations

import gc
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn

import flink_gpu as gpu
from benchmarks import figures
from benchmarks.clock import medians
from examples.mnist_cnn import network


def busy_share(ctx: Any, size: int, width: int) -> float:
    """The share of two passes, after one to warm up, in which the device computes."""
    on_gpu = ctx.device.type == "cuda"
    model = network(width).to(ctx.device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=on_gpu)

    def one_pass() -> float:
        computing = 0.0
        for batch in ctx.batches(size, shuffle_buffer=10_000, drop_last=True):
            start = time.perf_counter()
            loss = nn.functional.cross_entropy(model(batch["vector"]), batch["id"] % 10)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            computing += time.perf_counter() - start
            ctx.log(loss=loss)
        return computing

    one_pass()
    synchronize(ctx.device)
    recorder = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) if on_gpu else None
    with recorder or nullcontext():
        start = time.perf_counter()
        computing = one_pass() + one_pass()
        synchronize(ctx.device)
        elapsed = time.perf_counter() - start
    return (computing if recorder is None else kernel_seconds(recorder)) / elapsed


def kernel_seconds(recorder: Any) -> float:
    """The time during which at least one kernel ran. Copies do not count."""
    on_device = [event for event in recorder.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    spans = [event.time_range for event in on_device if not event.name.startswith(("Memcpy", "Optimizer"))]
    total = covered = 0.0
    for span in sorted(spans, key=lambda span: span.start):
        total += max(0.0, span.end - max(span.start, covered))
        covered = max(covered, span.end)
    return total / 1e6


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def convolution(channels_in: int, channels_out: int, size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(channels_in, channels_out, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(channels_out))


class Bottleneck(nn.Module):
    def __init__(self, channels_in: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            convolution(channels_in, width, 1),
            nn.ReLU(inplace=True),
            convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            convolution(width, 4 * width, 1),
        )
        self.shortcut = (
            nn.Identity() if channels_in == 4 * width else convolution(channels_in, 4 * width, 1, stride)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.body(images).add_(self.shortcut(images)).relu_()


def resnet50() -> nn.Module:
    layers: list[nn.Module] = [convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, padding=1)]
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def images_per_second(model: nn.Module, device: torch.device, side: int, size: int) -> float | None:
    """None if a batch of this size does not fit."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    try:
        images = torch.rand(size, 3, side, side, device=device)
        labels = torch.randint(1000, (size,), device=device)

        def step() -> None:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            synchronize(device)

        return size / medians(step, runs=3)[0].seconds
    except torch.OutOfMemoryError:
        return None


def largest_batch(speed_at: Callable[[int], float | None], size: int) -> tuple[int, float]:
    """The largest batch that fits, to within 2%, and its speed."""
    fits, speed, fails = 0, 0.0, None
    while fails is None or fails - fits > max(1, fits // 50):
        gc.collect()
        torch.cuda.empty_cache()
        if (measured := speed_at(size)) is None:
            fails = size
        else:
            fits, speed = size, measured
        size = size * 3 // 2 + 1 if fails is None else (fits + fails) // 2
    return fits, speed


def offload_gain(ctx: Any, cap: int, side: int) -> list[tuple[int, float]]:
    """The batch size and images per second of ResNet-50 in float32, without offload and then with it."""
    model = resnet50().to(ctx.device)
    speed_at = partial(images_per_second, model, ctx.device, side)
    if ctx.device.type != "cuda":
        plain = (4, speed_at(4) or 0.0)
        ctx.offload(model, 0, parameters=False)
        return [plain, (4, speed_at(4) or 0.0)]
    before = torch.cuda.get_per_process_memory_fraction(ctx.device)
    total = torch.cuda.get_device_properties(ctx.device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, cap / total), ctx.device)
    # Both sides get the allocator setting that loses least to fragmentation.
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        plain = largest_batch(speed_at, 16)
        ctx.offload(model, 0, parameters=False)
        return [plain, largest_batch(speed_at, 3 * plain[0])]
    finally:
        torch.cuda.set_per_process_memory_fraction(before, ctx.device)


def main() -> None:
    parser = figures.parser(__doc__)
    parser.add_argument(
        "--cap-gb", type=float, default=4, help="the host needs about 12 times as much memory"
    )
    arguments = parser.parse_args()
    on_gpu = arguments.device != "cpu"
    rows, size, width = (200_000, 4096, 64) if on_gpu else (5000, 64, 16)
    rows //= 10 if arguments.quick else 1

    t_env = gpu.environment(parallelism=1)
    train = partial(gpu.train, workers=1, device=arguments.device, progress=False)
    images = gpu.persist(gpu.from_numpy(t_env, np.random.default_rng(0).random((rows, 784), np.float32)))
    [busy] = train(images, partial(busy_share, size=size, width=width))
    gpu.unpersist(images)
    loop = partial(offload_gain, cap=int(arguments.cap_gb * 2**30), side=64 if arguments.quick else 224)
    [[(plain, plain_speed), (offloaded, speed)]] = train(
        gpu.from_arrow(t_env, pa.table({"unused": [0]})), loop
    )

    with figures.Report("training_device", arguments) as report:
        if on_gpu:
            report.add("GPU busy, CNN", f"{busy:.1%}", target="90%", met=busy >= 0.9)
            name = f"Largest ResNet-50 batch in {arguments.cap_gb:g} GB"
            report.rate(name, offloaded, "images", "without offload", plain, 4.7)
        else:
            report.add("Time not waiting for a batch, CNN", f"{busy:.1%}")
        report.add("ResNet-50 with offload", f"{speed:,.1f} images/s", f"{plain_speed:,.1f}, without offload")


if __name__ == "__main__":
    main()
