"""Training on 13 dense and 26 Zipf columns. The baselines get their batches encoded and on the device."""

from __future__ import annotations

from functools import partial

import flink_gpu as gpu
from benchmarks.apart import figures_of
from benchmarks.clock import less_start_up
from benchmarks.figures import Report
from benchmarks.recommend import eager
from benchmarks.recommend.support import BATCH, DENSE, MODELS, criteo, encoded, seconds_a_step, sizes

LATER_EPOCHS = 2


def run(report: Report, device: str, quick: bool) -> None:
    largest, steps = 10_000 if quick else 1_000_000, 2 if quick else 24 if device == "cpu" else 256
    counts = sizes(26, largest)
    rows = criteo(counts, steps * BATCH)
    train = partial(
        gpu.recommend.train,
        gpu.from_arrow(gpu.environment(1), rows),
        "clicked",
        dense=DENSE,
        categorical=[
            gpu.recommend.Categorical(f"C{at}", hash_buckets=size) for at, size in enumerate(counts)
        ],
        buckets=0,
        batch_size=BATCH,
        device=device,
        progress=False,
    )
    batches = encoded(rows, len(counts), device)[:64]
    fused = figures_of("torchrec", "recommend.torchrec_side", largest, steps) if device == "cpu" else []
    for at, (model, title) in enumerate(MODELS.items()):
        calls = (partial(train, model=model, epochs=1 + later) for later in (0, LATER_EPOCHS))
        ours = LATER_EPOCHS * len(rows) / less_start_up(*calls, runs=1 if quick else 3)
        [theirs] = seconds_a_step(device, quick, (eager.trainer(model, counts, device), batches))
        name = f"{title} on Criteo-shaped rows, batch 8,192"
        report.rate(name, ours, "rows/s", "eager torch", BATCH / theirs, 1.5 if device == "cpu" else 5)
        if fused:
            report.rate(name, ours, "rows/s", "TorchRec", BATCH / fused[at])
