"""What any job costs: small calls beside a trivial Java job, a program's start, and the JVM's memory."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import psutil
from pyflink.java_gateway import get_gateway
from pyflink.table import TableEnvironment

import flink_gpu as gpu
from benchmarks.clock import medians, timed
from benchmarks.figures import ROOT, Report, parser
from benchmarks.plane_support import VECTOR

Call = Callable[[], Any]
FIRST_JOBS = 50
MEGABYTE = 10**6
# Flink's timers hold on to the tasks of the last seconds.
_FORGETTING_SECONDS = 15


def small_calls(t_env: TableEnvironment, device: str) -> dict[str, Call]:
    points = gpu.from_numpy(t_env, np.random.default_rng(0).random((100, 8), np.float32))
    t_env.create_temporary_view("points", points)
    t_env.create_temporary_function("twice", gpu.udf("ARRAY<FLOAT>", device=device)(lambda v: 2 * v))

    return {
        "map_batches and to_numpy": lambda: gpu.to_numpy(
            gpu.map_batches(points, lambda v: 2 * v, inputs=["vector"], outputs=VECTOR, device=device)
        ),
        "A SQL query with a UDF": lambda: gpu.to_numpy(
            t_env.sql_query("SELECT twice(vector) AS vector FROM points")
        ),
        "A gang of two": lambda: gpu.linalg.Matrix.from_rows(points).sum(device=device, workers=2),
    }


@contextmanager
def trivial_java_job() -> Iterator[Call]:
    """Numbers into a sink that discards, on a MiniCluster that stays up. It uses nothing of flink-gpu."""
    flink = get_gateway().jvm.org.apache.flink
    settings = flink.configuration.Configuration()
    for key in ("rest.bind-address", "jobmanager.bind-host", "taskmanager.bind-host", "taskmanager.host"):
        settings.setString(key, "127.0.0.1")
    builder = flink.runtime.minicluster.MiniClusterConfiguration.Builder().setConfiguration(settings)
    cluster = flink.runtime.minicluster.MiniCluster(
        builder.withRandomPorts().setNumSlotsPerTaskManager(2).build()
    )
    environment = flink.streaming.api.environment.StreamExecutionEnvironment(settings).setParallelism(2)
    sink = flink.streaming.api.functions.sink.v2.DiscardingSink()

    def run() -> None:
        environment.fromSequence(0, 99).sinkTo(sink)
        cluster.executeJobBlocking(environment.getStreamGraph().getJobGraph())

    cluster.start()
    try:
        yield run
    finally:
        cluster.close()


def floor(report: Report, device: str, runs: int) -> None:
    calls = small_calls(gpu.environment(2), device)
    with trivial_java_job() as trivial:
        baseline, *ours = medians(trivial, *calls.values(), runs=runs)
    for name, own in zip(calls, ours, strict=True):
        report.seconds(name, own.seconds, "a trivial Java job", baseline.seconds, 0.5)


def cold_start(report: Report, runs: int) -> None:
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]

    def run(cache: str) -> float:
        """Until the program has ended. Its JVM may then go on, to write the archive of its classes."""
        command, variables = [sys.executable, "-c", example], os.environ | {"XDG_CACHE_HOME": cache}
        programs: list[subprocess.Popen[bytes]] = []

        def to_its_end() -> int:
            programs.append(subprocess.Popen(command, env=variables, stdout=subprocess.PIPE))
            return programs[0].wait()

        seconds, status = timed(to_its_end)
        programs[0].communicate()
        assert status == 0
        return seconds

    def twice() -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as cache:
            return run(cache), run(cache)

    first, seconds = np.median([twice() for _ in range(runs)], axis=0)
    report.add("The README's example, as a new program", f"{seconds:.1f} s")
    report.add("The same with an empty cache folder", f"{first:.1f} s")


def jvm_memory() -> dict[str, int]:
    jvm = get_gateway().jvm
    process = psutil.Process(jvm.java.lang.ProcessHandle.current().pid())
    resident = process.memory_info().rss
    # What an object with a finalizer refers to outlives the first collection. The histogram runs a second.
    jvm.System.gc()
    jvm.System.runFinalization()
    histogram = subprocess.check_output(["jcmd", str(process.pid), "GC.class_histogram"])
    pools = jvm.java.lang.management.ManagementFactory.getMemoryPoolMXBeans()
    return {
        "resident size": resident,
        "live heap": int(histogram.split()[-1]),
        "metaspace": next(pool.getUsage().getUsed() for pool in pools if pool.getName() == "Metaspace"),
    }


def after_many_jobs(device: str, jobs: int) -> list[dict[str, int]]:
    """The JVM's memory after the first jobs and after all. The three small calls take turns."""
    calls, found = list(small_calls(gpu.environment(2), device).values()), []
    for job in range(1, jobs + 1):
        calls[job % len(calls)]()
        if job in (FIRST_JOBS, jobs):
            time.sleep(_FORGETTING_SECONDS)
            found.append(jvm_memory())
    return found


def on_many_clusters(device: str, jobs: int) -> list[int]:
    """The JVM's resident size after the first jobs and after all, where each has other settings."""
    t_env, found = gpu.environment(2), []
    call = small_calls(t_env, device)["map_batches and to_numpy"]
    jvm = psutil.Process(get_gateway().jvm.java.lang.ProcessHandle.current().pid())
    for job in range(1, jobs + 1):
        t_env.get_config().set("gpu.batch.max-rows", str(1000 + job))
        call()
        if job in (FIRST_JOBS, jobs):
            time.sleep(_FORGETTING_SECONDS)
            found.append(jvm.memory_info().rss)
    return found


def growth_from_a_constant(device: str, size: int) -> int:
    """How much higher the peak of all processes is in three jobs with a constant than in three without."""
    points = gpu.from_numpy(gpu.environment(2), np.ones((100, 8), np.float32))
    large = np.random.default_rng(0).random(size // 4, np.float32)

    def three_jobs(constant: np.ndarray) -> None:
        keywords = {
            "inputs": ["vector"],
            "outputs": VECTOR,
            "constants": {"table": constant},
            "device": device,
        }
        for _ in range(3):
            gpu.to_numpy(gpu.map_batches(points, lambda v, table: v + table.sum(), **keywords))

    without = peak_during(partial(three_jobs, large[:1]))
    return peak_during(partial(three_jobs, large)) - without


def peak_during(call: Call) -> int:
    """Pages that several processes map count once."""
    peak, program = 0, psutil.Process()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(call)
        while not running.done():
            peak = max(peak, sum(each.memory_full_info().pss for each in [program, *program.children(True)]))
    running.result()
    return peak


def in_a_new_program(measure: Callable[[str, int], Any], device: str, size: int) -> Any:
    call = f"import json, {__spec__.name} as b; print(json.dumps(b.{measure.__name__}({device!r}, {size})))"
    return json.loads(subprocess.check_output([sys.executable, "-c", call], cwd=ROOT))


def memory(report: Report, device: str, jobs: int, size: int) -> None:
    early, late = in_a_new_program(after_many_jobs, device, jobs)
    sizes = {f"The JVM's {part} after {jobs:,} jobs": (early[part], late[part]) for part in early}
    sizes["Its resident size, where each job needs a new cluster"] = in_a_new_program(
        on_many_clusters, device, jobs
    )
    for name, (first, last) in sizes.items():
        baseline = f"{first / MEGABYTE:,.0f} MB, after {FIRST_JOBS}"
        report.add(name, f"{last / MEGABYTE:,.0f} MB", baseline, target="within 20%", met=last <= 1.2 * first)
    growth = in_a_new_program(growth_from_a_constant, device, size)
    name = f"Memory that a constant of {size // MEGABYTE} MB adds"
    report.add(name, f"{growth / MEGABYTE:,.0f} MB", target="twice its size", met=growth <= 2 * size)


def main() -> None:
    given = parser(__doc__).parse_args()
    with Report("jobs", given) as report:
        cold_start(report, 1 if given.quick else 3)
        floor(report, given.device, 3 if given.quick else 51)
        memory(report, given.device, *((60, 50 * MEGABYTE) if given.quick else (1000, 500 * MEGABYTE)))


if __name__ == "__main__":
    main()
