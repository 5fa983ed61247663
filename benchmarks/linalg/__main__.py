"""Linear algebra, PageRank and ALS beside the best single-process libraries and Spark MLlib.

    pip install --no-deps --target /some/folder faiss-cpu pyspark
    PYTHONPATH=/some/folder python -m benchmarks.linalg [gram svd ...] [--device cuda] [--quick]

Our figures are whole calls on persisted tables, less the time of a job that has nothing to do. A baseline
whose library is missing is reported as skipped.
"""

import argparse
import importlib
import os
import sys
import traceback

from benchmarks.linalg.bench import Bench

NAMES = ("gram", "matmul", "svd", "pca", "kmeans", "knn", "pagerank", "als", "scaling")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(NAMES)}; unset, all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--workers", type=int, help="unset, one for a GPU and up to two for the CPU")
    parser.add_argument("--quick", action="store_true", help="a smoke test, whose figures mean nothing")
    parser.add_argument("--no-spark", action="store_true", help="leave out the slowest baseline")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    workers = options.workers or (1 if options.device == "cuda" else min(2, len(os.sched_getaffinity(0))))
    failed = []
    with Bench(options.device, workers, options.quick, not options.no_spark) as bench:
        for name in options.names or NAMES:
            try:
                importlib.import_module(f"benchmarks.linalg.{name}").run(bench)
            except Exception:
                traceback.print_exc()
                failed.append(name)
    if failed:
        sys.exit(f"These benchmarks failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
