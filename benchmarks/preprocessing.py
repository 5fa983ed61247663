"""Peak memory of preprocessing a power-law graph, beside that of a tenth of its edges and entities.

Each size runs in a fresh program. Its memory is that of the client, the JVM and the workers together.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv

from benchmarks import figures

EDGES_PER_ENTITY = 10
_EDGES_AT_ONCE = 1 << 20


def power_law_edges(entities: int, edges: int, seed: int = 0) -> pa.Table:
    """Heads are uniform, and a tail's chance falls with its rank to the power 0.8."""
    random = np.random.default_rng(seed)
    tails = (entities * random.random(edges) ** 5).astype(np.int64)
    return pa.table({"head": random.integers(entities, size=edges), "tail": tails})


def write_power_law(path: Path, entities: int, edges: int) -> None:
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t")
    with path.open("wb") as file:
        for start in range(0, edges, _EDGES_AT_ONCE):
            pyarrow.csv.write_csv(
                power_law_edges(entities, min(_EDGES_AT_ONCE, edges - start), start), file, options
            )


def preprocess(folder: Path) -> None:
    import flink_gpu as gpu

    t_env = gpu.environment(2, config={"gpu.persist.dir": folder / "tables"})
    started = time.perf_counter()
    graph = gpu.embeddings.preprocess(gpu.read_edges(t_env, folder / "edges.tsv"), folder / "graph")
    print(json.dumps({"seconds": time.perf_counter() - started, "edges": graph.edges["train"]}))


def measure(edges: int) -> tuple[int, float]:
    """The peak of the summed resident sets, and the seconds."""
    with tempfile.TemporaryDirectory() as folder:
        write_power_law(Path(folder, "edges.tsv"), edges // EDGES_PER_ENTITY, edges)
        command = [sys.executable, "-m", "benchmarks.preprocessing", "--child", folder]
        with subprocess.Popen(command, cwd=figures.ROOT, stdout=subprocess.PIPE) as child:
            peak, root = 0, psutil.Process(child.pid)
            while child.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, sum(each.memory_info().rss for each in [root, *root.children(True)]))
                time.sleep(0.25)
            assert child.stdout is not None
            if child.returncode:
                raise SystemExit(child.returncode)
            result = json.loads(child.stdout.readline())
    assert result["edges"] == edges
    return peak, result["seconds"]


def main() -> None:
    arguments = figures.parser(__doc__)
    arguments.add_argument("--edges", type=int, help="edges of the larger graph (default: 50,000,000)")
    arguments.add_argument("--child", type=Path, help="preprocess the edges.tsv of this folder, and exit")
    options = arguments.parse_args()
    if options.child:
        return preprocess(options.child)
    if options.device != "cpu":
        raise SystemExit("Preprocessing uses no GPU. Leave out --device.")
    edges = options.edges or (200_000 if options.quick else 50_000_000)
    with figures.Report("preprocessing", options) as report:
        (small_peak, small_seconds), (peak, seconds) = (
            np.median([measure(size) for _ in range(1 if options.quick else 3)], axis=0)
            for size in (edges // 10, edges)
        )
        report.add(
            f"Peak memory at {edges:,} edges",
            f"{peak / 2**20:,.0f} MiB ({peak / small_peak:.2f} times)",
            f"{small_peak / 2**20:,.0f} MiB, at {edges // 10:,} edges",
            target="within 1.5 times",
            met=peak <= 1.5 * small_peak,
        )
        report.add(
            f"Time for {edges:,} edges",
            f"{seconds:.0f} s",
            f"{small_seconds:.0f} s, at {edges // 10:,} edges",
        )


if __name__ == "__main__":
    main()
