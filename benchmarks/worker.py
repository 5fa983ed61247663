"""What one batch costs a worker, whatever its size.

python -m benchmarks.worker

Batches of one short vector go through a function that does nothing. The figure is the processor time of all
the worker's threads, the kernel's part included.
"""

from __future__ import annotations

import statistics

import numpy as np
import psutil

from benchmarks.figures import Report, parser
from benchmarks.sessions import Flood, session_plan


def batch_seconds(device: str, library: str, batches: int) -> float:
    vectors = np.zeros((1, 8), np.float32)
    with Flood(*session_plan(lambda vector: vector, "ARRAY<FLOAT>", library, device)) as session:
        session.send_repeatedly(vectors, 100)
        worker, costs = psutil.Process(session.metrics["workerPid"]), []
        for _ in range(5):
            before = sum(worker.cpu_times()[:2])
            session.send_repeatedly(vectors, batches)
            costs.append((sum(worker.cpu_times()[:2]) - before) / batches)
    return statistics.median(costs)


def main() -> None:
    options = parser(__doc__).parse_args()
    with Report("worker", options) as report:
        for library in ("array", "torch"):
            seconds = batch_seconds(options.device, library, 200 if options.quick else 20_000)
            name = f'A batch\'s fixed cost, `library="{library}"`'
            report.add(name, f"{1e3 * seconds:.3f} ms", target="0.1 ms", met=seconds < 1e-4)


if __name__ == "__main__":
    main()
