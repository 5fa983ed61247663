"""The environment, the data and the table that the benchmarks share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from pyflink.table import Table

import flink_gpu as gpu
from benchmarks import clock
from benchmarks.figures import Report
from benchmarks.spark import Spark

Call = Callable[[], Any]


class Bench:
    def __init__(self, report: Report, device: str, workers: int, quick: bool, use_spark: bool) -> None:
        self.report = report
        self.device, self.quick, self.on_gpu = device, quick, device == "cuda"
        self.options = {"device": device, "workers": workers}
        self.t_env = gpu.environment(parallelism=workers)
        self.spark = Spark(use_spark and not self.on_gpu)
        self._points: dict[tuple[int, int, type], tuple[np.ndarray, Table]] = {}

    def __enter__(self) -> Bench:
        return self

    def __exit__(self, *_: object) -> None:
        self.spark.stop()

    def size(self, cpu: int, cuda: int) -> int:
        return cpu // 50 if self.quick else cuda if self.on_gpu else cpu

    def points(self, rows: int, columns: int, dtype: type = np.float32) -> tuple[np.ndarray, Table]:
        """Overlapping clusters whose columns differ in scale, as an array and a persisted table."""
        if (rows, columns, dtype) not in self._points:
            random = np.random.default_rng(0)
            centers = random.standard_normal((200, columns), np.float32) / 2
            array = random.standard_normal((rows, columns), np.float32)
            for part in np.array_split(array, max(1, rows // 50_000)):
                part += centers[random.integers(len(centers), size=len(part))]
            array *= np.geomspace(2, 0.5, columns, dtype=np.float32)
            array = array.astype(dtype, copy=False)
            self._points[rows, columns, dtype] = array, gpu.from_numpy(self.t_env, array)
        return self._points[rows, columns, dtype]

    def medians(self, *calls: Call, runs: int) -> list[clock.Timed]:
        return clock.medians(*calls, runs=1 if self.quick else runs)

    def beside(
        self,
        what: str,
        ours: Call,
        baselines: Mapping[str, Call],
        least: float | None,
        *,
        on_gpu: float | None = 20,
        runs: int = 5,
    ) -> list[Any]:
        """Report a call beside the fastest of the baselines, and return all results, ours first.

        Args:
            least: How many times the baseline's speed is the target on the CPU.
            on_gpu: Likewise, on a GPU.
        """
        own, *others = self.medians(ours, *baselines.values(), runs=runs)
        seconds, name = min(zip((other.seconds for other in others), baselines, strict=True))
        self.report.seconds(what, own.seconds, name, seconds, on_gpu if self.on_gpu else least)
        return [side.result for side in (own, *others)]
