"""The Python end of the Java bridge: one table environment's options, sessions and jobs."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from pyflink.java_gateway import get_gateway
from pyflink.table import Table, TableEnvironment

from flink_gpu.errors import UsageError
from flink_gpu.operators.failures import flink_failures, translate_everywhere
from flink_gpu.operators.gateway import share_class_loader_of
from flink_gpu.operators.java import jar_path
from flink_gpu.operators.pyflink_internals import java_of, settle_jars
from flink_gpu.operators.shared_blobs import supplying
from flink_gpu.runtime.blobs import Blob
from flink_gpu.runtime.options import Options
from flink_gpu.runtime.types import Schema, parse_type
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.location import open_store

_POLL_MILLIS = 100
_attaching = threading.RLock()


def parse_columns(columns_json: str) -> Schema:
    return {name: parse_type(text) for name, text in json.loads(columns_json)}


def uninstalled_package_path() -> str | None:
    """Where this package lies, unless the interpreter finds it there unaided."""
    parent = Path(__file__).parents[2]
    return None if parent.name.endswith("-packages") else str(parent)


def client_needs(*, is_embedded: bool) -> dict[str, Any]:
    """What a worker needs in order to run this program's functions."""
    needs: dict[str, Any] = {"python": "{}.{}".format(*sys.version_info)}
    if is_embedded:
        installed = (sys.prefix, sys.base_prefix)
        paths = [path for path in map(os.path.abspath, sys.path) if not path.startswith(installed)]
        # PyFlink adds a folder of its own for each job with a Python UDF.
        paths = [path for path in dict.fromkeys(paths) if "python-dist-" not in path]
        needs |= {"executable": sys.executable, "package_path": uninstalled_package_path(), "paths": paths}
    return needs


def java_spec(plan: Mapping[str, Any], blobs: Sequence[Blob], settings: Any) -> Any:
    """The Java `SessionSpec` of a plan."""
    sessions = get_gateway().jvm.org.flinkgpu.session
    return sessions.SessionSpec.of(
        json.dumps(plan), [_java_blob(blob, sessions.Blob) for blob in blobs], settings
    )


def _java_blob(blob: Blob, java_blobs: Any) -> Any:
    if not isinstance(blob, bytes):
        return java_blobs.open(blob.digest, blob.path)
    with tempfile.NamedTemporaryFile(prefix="flink-gpu-blob.") as file:
        file.write(blob)
        file.flush()
        return java_blobs.read(file.name)


@cache
def _name_tables_in_turn() -> None:
    """`str(table)` registers a view, and Flink would give a second thread its name before it exists."""
    name_of, naming = Table.__str__, threading.Lock()

    def name_in_turn(table: Table) -> str:
        with naming:
            return name_of(table)

    Table.__str__ = name_in_turn


class Bridge:
    def __init__(self, t_env: TableEnvironment) -> None:
        self.t_env = t_env
        translate_everywhere()
        _name_tables_in_turn()
        share_class_loader_of(t_env)
        self.add_jar(jar_path())
        self.jvm = get_gateway().jvm.org.flinkgpu
        self.jvm.planning.SharedPlanner.install(java_of(t_env))
        self.jvm.planning.SharedCatalogs.install(java_of(t_env))
        self.java = self.jvm.planning.TableBridge(java_of(t_env))
        self._settled_jars = ""
        self.last_report: dict[str, int] = {}
        """The duration and counters of the last job that ended here."""

    @staticmethod
    def of(t_env: TableEnvironment) -> Bridge:
        """The environment's bridge. The first call attaches the jar."""
        if not isinstance(t_env, TableEnvironment):
            raise UsageError(f"A TableEnvironment is needed here, not a {type(t_env).__name__}.")
        with _attaching:
            bridge = t_env.__dict__.get("_flink_gpu_bridge")
            if bridge is None:
                bridge = t_env.__dict__["_flink_gpu_bridge"] = Bridge(t_env)
        return bridge

    def options(self) -> Options:
        return Options(json.loads(self.java.optionsJson()))

    def store(self) -> BlockStore:
        return open_store(self.options()["gpu.persist.dir"])

    def parallelism(self) -> int:
        return self.java.defaultParallelism()

    def schema(self, table: Table) -> Schema:
        return parse_columns(self.jvm.planning.TableBridge.columnsJson(java_of(table)))

    def python_needs(self) -> dict[str, Any]:
        return client_needs(is_embedded=self.java.isEmbedded())

    def spec(self, plan: Mapping[str, Any], blobs: Sequence[Blob] = ()) -> Any:
        """The Java `SessionSpec` of a plan."""
        self.options()
        self._settle_jars()
        complete = {**plan, "worker": {**self.python_needs(), **plan.get("worker", {})}}
        return java_spec(complete, blobs, self.java.configuration())

    def jobs(self) -> Any:
        """The Java `Jobs`, with the settings as they are now. Their workers are this program's."""
        self.options()
        self._settle_jars()
        return self.java.jobs(self.client_needs_json())

    def _settle_jars(self) -> None:
        """PyFlink's own way takes a tenth of a small job's time, so it is only taken after a change."""
        if self.java.jarSettings() != self._settled_jars:
            self.add_jar(jar_path())
            settle_jars(self.t_env)
            self._settled_jars = self.java.jarSettings()

    def client_needs_json(self) -> str:
        return json.dumps({**self.python_needs(), "client": sys.executable})

    def launch(
        self,
        make_job: Callable[[Any], Any],
        name: str,
        store: BlockStore | None,
        is_done: Callable[[], bool] = lambda: False,
    ) -> list[Any]:
        """`wait` for a job, keep its report, and return the receipts that came with that.

        `make_job` is given the Java `Jobs`. `store` is the persist folder, if the job's workers must see it.
        """
        started, jobs = time.monotonic(), self.jobs()
        requests = None if store is None else jobs.askForSharedBlobs()
        with (
            tempfile.NamedTemporaryFile(prefix="flink-gpu-report.") as file,
            supplying(requests, store) as serve,
        ):

            def look() -> bool:
                serve()
                return is_done()

            self.wait(make_job(jobs), name, look, lambda ended: ended.writeResult(file.name), requests)
            text = file.read()
        report: dict[str, Any] = (
            json.loads(text) if text else {"millis": round(1e3 * (time.monotonic() - started))}
        )
        receipts, self.last_report = report.pop("receipts", []), report
        return receipts

    def wait(
        self,
        work: Any,
        name: str,
        is_done: Callable[[], bool] = lambda: False,
        take: Callable[[Any], Any] = lambda ended: ended.result(),
        blob_requests: Any = None,
    ) -> Any:
        """The result of a Java `Callable`. Ctrl-C cancels its job, and so does `is_done`, giving None."""
        with flink_failures(name):
            running = self.jvm.jobs.Background(work, blob_requests)
            try:
                running.start()
                while not running.awaitEnd(_POLL_MILLIS):
                    if is_done():
                        return None
                return take(running)
            finally:
                running.stop()

    def add_jar(self, path: Path) -> None:
        """Append to `pipeline.jars`, keeping the user's own."""
        url = path.as_uri()
        config = self.t_env.get_config()
        jars = [
            jar.strip(" '\"")
            for jar in config.get("pipeline.jars", "").strip("[]").replace(",", ";").split(";")
        ]
        if url not in jars:
            config.set("pipeline.jars", ";".join([*filter(None, jars), url]))
