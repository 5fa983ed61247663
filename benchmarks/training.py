"""How well a Flink pipeline feeds a training loop: overlap, speed against a DataLoader, and memory.

    python -m benchmarks.training [--device cuda] [--quick]

Each side is a whole call, less the same call on a few batches. With --quick the runs are too short to
mean anything.
"""

from __future__ import annotations

import multiprocessing
import random
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import psutil
import pyarrow as pa

import flink_gpu as gpu
from benchmarks.clock import medians
from benchmarks.figures import Report, parser

BATCH = 256
WIDTH = 256
FEW = 4
RUNS = 3
OUTPUTS = {"x": "ARRAY<FLOAT>", "y": "BIGINT"}

Maker = Callable[[int], dict[str, np.ndarray]]


def numpy_batch(seed: int, rows: int = BATCH) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(seed)
    return {"x": generator.standard_normal((rows, WIDTH), np.float32), "y": generator.integers(10, size=rows)}


def python_batch(seed: int, draws: int = 50_000) -> dict[str, np.ndarray]:
    """A batch whose cost is in the interpreter."""
    generator = random.Random(seed)
    walk = 0.0
    for _ in range(draws):
        walk += generator.random() - 0.5
    return {"x": np.full((BATCH, WIDTH), walk / draws, np.float32), "y": np.full(BATCH, seed % 10)}


def generated(t_env: Any, make: Maker, batches: int, generators: int) -> Any:
    def generate(seeds: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
        yield from map(make, seeds.tolist())

    t_env.get_config().set("parallelism.default", str(generators))
    seeds = gpu.from_arrow(t_env, pa.table({"seed": np.arange(batches)}))
    return gpu.flat_map_batches(seeds, generate, inputs=["seed"], outputs=OUTPUTS)


def seconds_per_batch(batches: int, *sides: Callable[[int], object]) -> list[float]:
    """Each side takes a number of batches. They run in turns."""
    calls = [partial(side, count) for side in sides for count in (FEW, batches)]
    seconds = [run.seconds for run in medians(*calls, runs=RUNS)]
    return [(many - few) / (batches - FEW) for few, many in zip(seconds[::2], seconds[1::2], strict=True)]


def consume(batches: Iterable[Any], step: Callable[[Any], object]) -> None:
    import torch

    torch.set_num_threads(1)
    for batch in batches:
        step(batch)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def training_step(device: Any) -> Callable[[dict], None]:
    import torch
    from torch import nn

    hidden = 768 if device.type == "cpu" else 16384
    layers = [
        nn.Linear(WIDTH, hidden),
        nn.ReLU(),
        nn.Linear(hidden, hidden),
        nn.ReLU(),
        nn.Linear(hidden, 10),
    ]
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step(batch: dict) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch["x"]), batch["y"]).backward()
        optimizer.step()

    return step


def overlap(report: Report, t_env: Any, device: str, quick: bool) -> None:
    import torch

    batches = 60 if quick else 700
    step = training_step(torch.device(device))
    batch = {name: torch.as_tensor(values, device=device) for name, values in python_batch(0).items()}
    train = partial(gpu.train, workers=1, device=device, progress=False)

    def only_training(count: int) -> None:
        consume([batch] * count, step)

    def only_generating(count: int) -> None:
        consume(range(count), partial(python_batch, draws=draws))

    def loop(ctx: Any) -> None:
        consume(ctx.batches(BATCH), training_step(ctx.device))

    def together(count: int) -> None:
        train(generated(t_env, partial(python_batch, draws=draws), count, 1), loop)

    draws = 50_000
    for _ in range(2):
        training, generation = seconds_per_batch(60, only_training, only_generating)
        draws = int(draws * training / generation)
    training, generation, both = seconds_per_batch(batches, only_training, only_generating, together)
    alone = f"{generation * 1e3:.1f} ms generating, {training * 1e3:.1f} ms training"
    report.add(
        "A step, generating and training",
        f"{both * 1e3:.1f} ms",
        alone,
        target="1.25 times either",
        met=both <= 1.25 * max(generation, training),
    )


def data_loader(make: Maker, batches: int, workers: int, device: str) -> Iterator[dict]:
    """Whole batches from each worker, with no collating: the fastest way to use a DataLoader."""
    import torch
    from torch.utils.data import DataLoader, Dataset

    class Generated(Dataset):
        def __len__(self) -> int:
            return batches

        def __getitem__(self, seed: int) -> dict[str, torch.Tensor]:
            return {name: torch.from_numpy(values) for name, values in make(seed).items()}

    options = {"num_workers": workers, "prefetch_factor": 4, "pin_memory": device != "cpu"}
    for batch in DataLoader(Generated(), batch_size=None, multiprocessing_context="fork", **options):
        yield {name: values.to(device, non_blocking=True) for name, values in batch.items()}


def read(batch: dict) -> None:
    batch["x"].sum()


def data_loader_seconds(make: Maker, batches: int, device: str) -> float:
    return seconds_per_batch(batches, lambda count: consume(data_loader(make, count, 2, device), read))[0]


def feeding(report: Report, t_env: Any, device: str, quick: bool) -> None:
    def train(make: Maker, count: int) -> None:
        table = generated(t_env, make, count, 2)
        gpu.train(
            table, lambda ctx: consume(ctx.batches(BATCH), read), workers=1, device=device, progress=False
        )

    for name, make, batches in (("NumPy", numpy_batch, 3000), ("pure Python", python_batch, 1200)):
        batches //= 20 if quick else 1
        [ours] = seconds_per_batch(batches, partial(train, make))
        # A DataLoader forks, which is only safe in a process without PyFlink's threads.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            theirs = process.submit(data_loader_seconds, make, batches, device).result()
        report.rate(
            f"Feeding from 2 {name} generators", BATCH / ours, "rows/s", "DataLoader", BATCH / theirs, 1
        )


def memory(report: Report, t_env: Any, device: str, quick: bool) -> None:
    from pyflink.java_gateway import get_gateway

    batches, size = 5000 if quick else 100_000, 8
    used = []

    def measure(record: Any) -> None:
        # The JVM's resident size follows its collector's mood, so its live heap is counted instead.
        jvm = get_gateway().jvm
        jvm.System.gc()
        jvm.System.runFinalization()
        jvm.System.gc()
        heap = jvm.java.lang.management.ManagementFactory.getMemoryMXBean().getHeapMemoryUsage().getUsed()
        used.append(heap + sum(psutil.Process(int(pid)).memory_info().rss for pid in record.values.values()))

    def loop(ctx: Any) -> None:
        for batch in ctx.batches(size, shuffle_buffer=1024):
            time.sleep(1e-4)
            if ctx.step in (batches // 5, batches * 99 // 100):
                ctx.log(trainer=psutil.Process().pid, generator=batch["y"][0])
                time.sleep(1)

    def make(seed: int) -> dict[str, np.ndarray]:
        return numpy_batch(seed, 100 * size) | {"y": np.full(100 * size, psutil.Process().pid)}

    table = generated(t_env, make, batches // 100, 1)
    gpu.train(table, loop, workers=1, device=device, progress=False, on_log=measure)
    early, late = used
    figures = (f"{late / 1e6:,.0f} MB", f"{early / 1e6:,.0f} MB, after a fifth")
    report.add(f"Memory after {batches:,} batches", *figures, target="flat", met=late <= 1.05 * early)


def main() -> None:
    options = parser(__doc__).parse_args()
    t_env = gpu.environment(parallelism=2)
    with Report("training", options) as report:
        for part in (overlap, feeding, memory):
            part(report, t_env, options.device, options.quick)


if __name__ == "__main__":
    main()
