"""Embedding training on a GPU, in Marius's configurations, beside an eager torch trainer.

    python -m benchmarks.embeddings_gpu

Our calls start from persisted tables. The rate leaves out a call of one epoch, on both sides.
`--quick --device cpu` checks the script itself on a machine with no GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from pyflink.table import Table, TableEnvironment

import flink_gpu as gpu
from benchmarks.clock import less_start_up, medians
from benchmarks.embeddings_support import split_files
from benchmarks.figures import Report, parser
from benchmarks.marius import (
    MARIUS_PAPER,
    MARIUS_README,
    eager_epochs,
    epochs_to_quality,
    report_quality,
    report_rate,
    sized,
)
from flink_gpu.compute.embeddings.config import TrainingConfig

RUNS = 3


def persisted_splits(t_env: TableEnvironment, name: str) -> list[Table]:
    return [gpu.persist(gpu.read_edges(t_env, path)) for path in split_files(name)]


def train(edges: Table, config: TrainingConfig, device: str, **tables: Any) -> Any:
    return gpu.embeddings.train(edges, device=device, progress=False, **tables, **asdict(config))


def throughput(report: Report, edges: Table, device: str, quick: bool) -> None:
    config, rows = sized(MARIUS_README, quick), gpu.to_arrow(edges)

    def rate_of(run: Callable[[TrainingConfig], object]) -> float:
        seconds = less_start_up(partial(run, replace(config, epochs=1)), partial(run, config), RUNS)
        return len(rows) * ((config.epochs or 0) - 1) / seconds

    rate = rate_of(partial(train, edges, device=device))
    eager_rate = rate_of(partial(eager_epochs, rows, device=torch.device(device)))
    report_rate(report, "FB15k as in Marius's README", rate, eager_rate)


def time_to_quality(report: Report, splits: list[Table], device: str, quick: bool) -> None:
    (edges, valid, test), config = splits, sized(MARIUS_PAPER, quick)
    history = train(edges, config, device, validation=valid, known=[test]).history
    epochs = epochs_to_quality(history)
    [(training, model)] = medians(partial(train, edges, replace(config, epochs=epochs), device), runs=RUNS)
    evaluate = partial(model.evaluate, test, known=[edges, valid], device=device)
    [(evaluation, ranks)] = medians(evaluate, runs=RUNS)
    report_quality(report, epochs, ranks.mrr, training, evaluation)


def best_preset(report: Report, splits: list[Table], device: str, quick: bool) -> None:
    (edges, valid, test), config = splits, sized(TrainingConfig.create("best"), quick)
    run = partial(train, edges, config, device, validation=valid, known=[test])
    [(seconds, model)] = medians(run, runs=RUNS)
    mrr = model.evaluate(test, known=[edges, valid], device=device).mrr
    report.add("Test MRR, FB15k-237, preset best", f"{mrr:.3f}", target="0.37", met=mrr >= 0.37)
    report.add("That run, with validation", f"{seconds:.0f} s", target="180 s", met=seconds <= 180)


def main() -> None:
    options = parser(__doc__, "cuda").parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        raise SystemExit("There is no usable GPU. `--quick --device cpu` runs the script without one.")
    t_env = gpu.environment(1)
    fb15k, fb15k237 = (
        persisted_splits(t_env, "umls" if options.quick else name) for name in ("fb15k", "fb15k-237")
    )
    with Report("embeddings_gpu", options) as report:
        throughput(report, fb15k[0], options.device, options.quick)
        time_to_quality(report, fb15k, options.device, options.quick)
        best_preset(report, fb15k237, options.device, options.quick)


if __name__ == "__main__":
    main()
