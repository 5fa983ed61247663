"""Embeddings of partitioned graphs: their quality, and training under a memory budget.

First FB15k-237 in memory, from a buffer and on two workers. Then, on the CPU, a power-law graph of four times
its budget, in a process whose data segment the kernel limits; or on a GPU, 10M entities with all of their
vectors and optimizer state on the device, and with room for a quarter.
"""

from __future__ import annotations

import multiprocessing
import re
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

import flink_gpu as gpu
from benchmarks import figures
from benchmarks.arrow_graphs import preprocess_arrow
from benchmarks.clock import less_start_up
from benchmarks.preprocessing import power_law_edges
from flink_gpu.compute.embeddings import model_files
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.history import Epoch
from flink_gpu.compute.embeddings.partitioned import trainer
from flink_gpu.compute.embeddings.partitioned.graph import PartitionedGraph
from flink_gpu.compute.embeddings.partitioned.placement import partitions_for
from flink_gpu.compute.fitting.request import TrainingRequest

MIB = 1 << 20
OVERHEAD = 768 * MIB
"""Beside the budget: Python, a CUDA build of torch, and their threads."""
# Address space that threads reserve for their stacks and heaps, and mostly never touch.
_RESERVED = 128 * MIB


def quality(report: figures.Report, t_env: Any, home: Path, device: str, quick: bool) -> None:
    name, data = ("UMLS", "umls") if quick else ("FB15k-237", "fb15k-237")
    files = (next(figures.data_folder(data).glob(f"{split}.tsv*")) for split in ("train", "valid", "test"))
    edges, *held_out = (gpu.persist(gpu.read_edges(t_env, path)) for path in files)
    valid, test = map(gpu.to_arrow, held_out)
    graph = gpu.embeddings.preprocess(edges, home / "quality", partitions=16)

    def run(source: Any, **settings: Any) -> tuple[float, Any]:
        model = gpu.embeddings.train(source, device=device, epochs=3 if quick else None, **settings)
        return model.evaluate(test, known=[edges, valid], device=device).mrr, model

    whole, _ = run(edges)
    for title, settings in (
        ("16 partitions, buffer of 4", {"buffer_partitions": 4}),
        ("2 workers", {"workers": 2}),
    ):
        mrr, model = run(graph, **settings)
        met = mrr >= whole - 0.01
        report.add(
            f"{name} test MRR, {title}, {model.run['hubs']:,} hubs",
            f"{mrr:.3f}",
            f"{whole:.3f}, in memory",
            target="within 0.01",
            met=met,
        )
        if "workers" not in settings:
            swaps = max(epoch.swaps for epoch in model.history)
            report.add(
                "Swaps in an epoch of that", f"{swaps}", "42, BETA", target="at most 42", met=swaps <= 42
            )


def under_budget(report: figures.Report, t_env: Any, home: Path, quick: bool) -> None:
    budget, entities, edges = (32 * MIB, 240_000, 300_000) if quick else (256 * MIB, 1_500_000, 3_500_000)
    config = TrainingConfig(dim=100, negatives=500, batch_size=1000, epochs=1, memory_budget=budget)
    graph = gpu.embeddings.preprocess(
        gpu.from_arrow(t_env, power_law_edges(entities, edges)),
        home / "power-law",
        partitions=partitions_for(entities, config.row_bytes, budget),
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        idle, peak = fresh.submit(_train_within_limit, graph.folder, config, home).result()
    (epoch,) = model_files.read_history(model_files.MODEL.at(home / "model").open().manifest, Epoch)
    state, waiting = graph.entities * config.row_bytes, epoch.waited_seconds / epoch.seconds
    report.add(
        f"Vectors and optimizer state of {graph.entities:,} entities",
        f"{state / MIB:,.0f} MiB",
        f"{budget / MIB:,.0f} MiB, the budget",
        target="at least 4 times",
        met=state >= 4 * budget,
    )
    report.add(
        "Peak memory of training them from disk",
        f"{peak / MIB:,.0f} MiB",
        f"{idle / MIB:,.0f} MiB, the process when idle",
        target=f"under the budget + {OVERHEAD // MIB} MiB",
        met=peak <= budget + OVERHEAD,
    )
    report.add(
        f"Time waiting for IO, in {epoch.swaps} swaps",
        f"{waiting:.1%}",
        target="under 15%",
        met=waiting < 0.15,
    )


def capped_device(report: figures.Report, t_env: Any, home: Path, device: str, quick: bool) -> None:
    entities, edges = (1_000_000, 5_000_000) if quick else (10_000_000, 100_000_000)
    settings = {
        "model": "distmult",
        "dim": 100,
        "batch_size": 10_000,
        "chunks": 16,
        "negatives": 512,
    }
    row = TrainingConfig(**settings).row_bytes
    cap = entities * row // 4 if not quick else 400 * MIB
    graph = gpu.embeddings.preprocess(
        gpu.from_arrow(t_env, power_law_edges(entities, edges)),
        home / "large",
        partitions=partitions_for(entities, row, cap),
    )

    def speed(**more: Any) -> float:
        """Less the time of a call with one epoch."""
        train = partial(gpu.embeddings.train, graph, device=device, progress=False, **settings, **more)
        return 2 * edges / less_start_up(partial(train, epochs=1), partial(train, epochs=3), runs=3)

    resident = speed(placement="device")
    t_env.get_config().set("gpu.memory.limit", str(cap))
    capped = speed(placement="host", device_budget=cap)
    report.add(
        f"{graph.entities:,} entities on {cap / MIB:,.0f} MiB of device memory",
        f"{capped:,.0f} edges/s",
        f"{resident:,.0f} edges/s, all on the device",
        times_better=capped / resident,
        target="0.5 times",
        met=capped >= resident / 2,
    )


def _train_within_limit(graph: Path, config: TrainingConfig, home: Path) -> tuple[int, int]:
    """The resident bytes before training and at their peak."""
    cpu = torch.device("cpu")
    tiny = preprocess_arrow(pa.table({"head": [1, 2], "tail": [2, 3]}), home / "tiny", 2)
    trainer.train(tiny, TrainingConfig(dim=2, epochs=1), cpu, TrainingRequest(output=home / "warm-up"))
    idle, limit = _status("VmRSS"), _status("VmData") + (config.memory_budget or 0) + _RESERVED
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    trainer.train(PartitionedGraph(graph), config, cpu, TrainingRequest(output=home / "model"))
    return idle, _status("VmHWM")


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])


def main() -> None:
    arguments = figures.parser(__doc__)
    arguments.add_argument("--only", choices=["quality", "budget"], help="run one half")
    options = arguments.parse_args()
    with figures.Report("embeddings_large", options) as report, tempfile.TemporaryDirectory() as name:
        home, t_env = Path(name), gpu.environment(1)
        if options.only != "budget":
            quality(report, t_env, home, options.device, options.quick)
        if options.only != "quality" and options.device == "cpu":
            under_budget(report, t_env, home, options.quick)
        elif options.only != "quality":
            capped_device(report, t_env, home, options.device, options.quick)


if __name__ == "__main__":
    main()
