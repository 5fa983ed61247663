"""`map_batches` in streaming mode: its latency at 1,000 rows a second, and its speed when saturated.

Latency runs from this program's write to a socket, through the job, to its read from another socket.
"""

from __future__ import annotations

import socket
import struct
import threading
import time
from functools import partial
from typing import Any

import numpy as np
from pyflink.datastream import DataStream
from pyflink.java_gateway import get_gateway
from pyflink.table import Table

import flink_gpu as gpu
from benchmarks.clock import less_start_up
from benchmarks.figures import Report, parser
from benchmarks.normalising import RUNS, normalise
from benchmarks.plane_support import VECTOR, discard

HOST = "127.0.0.1"
ROWS_PER_SECOND = 1000
WARM_UP_SECONDS = 4
ROW = struct.Struct(">xd")
"""How Flink serializes a row of one DOUBLE."""


def latencies(device: str, delay_ms: int, duration: float) -> np.ndarray:
    """Each row's time through a job, in milliseconds."""
    t_env = gpu.environment(1, streaming=True, config={"gpu.batch.max-delay": f"{delay_ms} ms"})
    env = t_env._j_tenv.execEnv()
    with socket.create_server((HOST, 0)) as source, socket.create_server((HOST, 0)) as sink:
        lines = DataStream(env.socketTextStream(HOST, source.getsockname()[1]))
        rows = gpu.map_batches(
            lines,
            lambda texts: list(map(float, texts)),
            inputs=["f0"],
            outputs={"f0": "DOUBLE"},
            device=device,
        )
        java, schemas = rows._j_data_stream, get_gateway().jvm.org.apache.flink.api.common.serialization
        schema = schemas.TypeInformationSerializationSchema(java.getType(), env.getConfig())
        java.writeToSocket(HOST, sink.getsockname()[1], schema)
        job = env.executeAsync("latency")
        source.settimeout(120)
        sink.settimeout(120)
        began = time.perf_counter()
        threading.Thread(target=send, args=(source.accept()[0], began, WARM_UP_SECONDS + duration)).start()
        times = np.array(receive(sink.accept()[0], began))
    job.getJobExecutionResult().get()
    assert len(times) == (WARM_UP_SECONDS + duration) * ROWS_PER_SECOND
    return 1e3 * times[WARM_UP_SECONDS * ROWS_PER_SECOND :]


def send(connection: socket.socket, began: float, duration: float) -> None:
    with connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        start = time.perf_counter()
        for row in range(round(duration * ROWS_PER_SECOND)):
            time.sleep(max(0, start + row / ROWS_PER_SECOND - time.perf_counter()))
            connection.sendall(f"{time.perf_counter() - began}\n".encode())


def receive(connection: socket.socket, began: float) -> list[float]:
    times, pending = [], b""
    with connection:
        while chunk := connection.recv(1 << 16):
            now = time.perf_counter() - began
            # Flink's socket sink holds back small writes until the last is acknowledged.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            pending += chunk
            complete = len(pending) - len(pending) % ROW.size
            times += [now - sent for (sent,) in ROW.iter_unpack(pending[:complete])]
            pending = pending[complete:]
    return times


def saturated_rows_per_second(device: str, streaming: bool, rows: int) -> float:
    """Another session makes the rows, since a cross join would be another operator in each mode."""
    t_env = gpu.environment(1, streaming=streaming, config={"gpu.fusion.enabled": False})
    vectors = np.random.default_rng(0).random((8000, 128), np.float32)

    def repeat(ids: Any, times: int) -> Any:
        for n in range(times):
            yield np.full(len(vectors), n), np.arange(len(vectors)), vectors

    def job(count: int) -> Table:
        outputs = {"n": "BIGINT", "id": "BIGINT", **VECTOR}
        seed, constants = (
            gpu.from_numpy(t_env, [[0]], dtype="float32"),
            {"times": max(1, count // len(vectors))},
        )
        made = gpu.flat_map_batches(seed, repeat, inputs=["id"], outputs=outputs, constants=constants)
        return gpu.map_batches(made, normalise, inputs=["vector"], outputs=VECTOR, device=device)

    return rows / less_start_up(partial(discard, t_env, job(1)), partial(discard, t_env, job(rows)), RUNS)


def main() -> None:
    options = parser(__doc__).parse_args()
    rows, duration = (400_000, 2) if options.quick else (8_000_000, 15)
    with Report("streaming", options) as report:
        for delay in (50, 10):
            median, slowest = np.percentile(latencies(options.device, delay, duration), [50, 99])
            name, target = f"p99 latency, max-delay {delay} ms", delay + 20
            ours = f"{slowest:.0f} ms (median {median:.0f})"
            report.add(name, ours, target=f"{target} ms", met=slowest < target)
        batch, stream = (saturated_rows_per_second(options.device, mode, rows) for mode in (False, True))
        report.rate("Saturated, 128 floats", stream, "rows/s", "batch mode", batch, 0.8)


if __name__ == "__main__":
    main()
