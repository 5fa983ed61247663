"""What a batch costs, whatever its size: each has one short vector, and the function does nothing."""

from __future__ import annotations

from functools import partial

import flink_gpu as gpu
from benchmarks.figures import Report, parser
from benchmarks.plane_support import VECTOR, rows_per_second


def main() -> None:
    options = parser(__doc__).parse_args()
    t_env = gpu.environment(1, config={"gpu.batch.max-rows": 1, "gpu.device": options.device})
    with Report("worker", options) as report:
        for library in ("array", "torch"):
            same = partial(
                gpu.map_batches, fn=lambda v: v, inputs=["vector"], outputs=VECTOR, library=library
            )
            seconds = 1 / rows_per_second(t_env, same, 3000 if options.quick else 20_000, 8)
            name = f'A batch\'s fixed cost, `library="{library}"`'
            report.add(name, f"{1e3 * seconds:.3f} ms", target="0.1 ms", met=seconds < 1e-4)


if __name__ == "__main__":
    main()
