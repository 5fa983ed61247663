"""Spark in local mode on all cores, with its input cached before any clock starts."""

from __future__ import annotations

import importlib.util
import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq


class Spark:
    def __init__(self, wanted: bool) -> None:
        self._wanted = wanted
        self._session: Any = None
        self._folder = tempfile.TemporaryDirectory(prefix="flink-gpu-spark-")
        self._frames: dict[str, Any] = {}
        self.cores = len(os.sched_getaffinity(0))

    def available(self) -> bool:
        if self._wanted and importlib.util.find_spec("pyspark") is None:
            print("  Spark: skipped, pyspark is not installed")
            return False
        return self._wanted

    def frame(self, name: str, table: pa.Table) -> Any:
        """The table as a cached DataFrame. A column `vector` becomes `features`."""
        from pyspark.ml.functions import array_to_vector

        if name not in self._frames:
            path = Path(self._folder.name, f"{name}.parquet")
            pq.write_table(table, path, row_group_size=16_384, compression="none", use_dictionary=False)
            frame = self.session().read.parquet(str(path))
            if "vector" in frame.columns:
                frame = frame.select(array_to_vector("vector").alias("features"))
            self._frames[name] = frame.repartition(self.cores).cache()
            self._frames[name].count()
        return self._frames[name]

    def stop(self) -> None:
        if self._session is not None:
            self._session.stop()
        self._folder.cleanup()

    def session(self) -> Any:
        from pyspark.sql import SparkSession

        if self._session is None:
            os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
            settings = {
                "spark.driver.memory": "6g",
                "spark.driver.host": "127.0.0.1",
                "spark.driver.bindAddress": "127.0.0.1",
                "spark.ui.enabled": "false",
                "spark.ui.showConsoleProgress": "false",
                "spark.log.level": "ERROR",
                "spark.local.dir": self._folder.name,
                "spark.sql.shuffle.partitions": self.cores,
                # Over TCP, Spark and its Python process sometimes wait for each other for ever.
                "spark.python.unix.domain.socket.enabled": "true",
                "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
            }
            builder = SparkSession.builder.master(f"local[{self.cores}]").config(map=settings)
            # Each of its tasks has a core already.
            with mock.patch.dict(os.environ, OPENBLAS_NUM_THREADS="1"):
                self._session = builder.getOrCreate()
        return self._session
