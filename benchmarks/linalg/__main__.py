"""Linear algebra, PageRank and ALS beside the best single-process libraries and Spark MLlib.

    python -m benchmarks.linalg [gram svd ...] [--device cuda] [--quick]

Each figure is the median wall time of a whole call. Ours start from a persisted table.
"""

import importlib
import os

from benchmarks import figures
from benchmarks.linalg.bench import Bench

NAMES = ("gram", "matmul", "svd", "pca", "kmeans", "knn", "pagerank", "paths", "als", "scaling")


def main() -> None:
    parser = figures.parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(NAMES)}; unset, all")
    parser.add_argument("--workers", type=int, help="unset, one for a GPU and up to two for the CPU")
    parser.add_argument("--no-spark", action="store_true", help="leave out the slowest baseline")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    workers = options.workers or (1 if options.device == "cuda" else min(2, len(os.sched_getaffinity(0))))
    with (
        figures.Report("linalg", options) as report,
        Bench(report, options.device, workers, options.quick, not options.no_spark) as bench,
    ):
        for name in options.names or NAMES:
            importlib.import_module(f"benchmarks.linalg.{name}").run(bench)


if __name__ == "__main__":
    main()
