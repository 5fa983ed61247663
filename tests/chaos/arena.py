"""A cluster of two TaskManagers, its client and its small disks, with a census of what is left on them."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from flink_gpu.cluster.local import LocalCluster
from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.cleanup import collect
from tests.chaos.client import Client
from tests.support.clusters import add_task_manager

HANG_SECONDS = 150
HEARTBEAT_SECONDS = 15
JOB_SETTINGS = {
    "gpu.device": "cpu",
    "gpu.batch.max-rows": 100,
    "gpu.persist.block-size": "16 kb",
    "gpu.persist.grace": "20 s",
    "gpu.worker.suspend-timeout": "2 s",
    "gpu.gang.slot-timeout": "60 s",
    "restart-strategy.type": "fixed-delay",
    "restart-strategy.fixed-delay.attempts": 8,
    "restart-strategy.fixed-delay.delay": "500 ms",
    "client.heartbeat.timeout": f"{HEARTBEAT_SECONDS} s",
}
# Hidden files are unfinished writes. Flink's own sink leaves those of a failed attempt.
UNFINISHED = re.compile(r"\.(?!part-).*|.*\.(tmp|part|partial)")


class Arena:
    def __init__(self, stack, folder, cluster_config):
        self.disk, self.shared_memory = folder / "disk", folder / "shm"
        self.can_fill = stack.enter_context(_mounted(self.disk))
        stack.enter_context(_mounted(self.shared_memory))
        # Short, since it holds sockets. The variable also marks every process of this arena.
        self.runtime = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chaos")))
        self._variables = {"FLINK_GPU_RUNTIME_DIR": str(self.runtime)}
        self.store = BlockStore(str(self.disk / "tables"))
        self.settings = JOB_SETTINGS | {
            "gpu.persist.dir": self.store.root,
            "gpu.ring.dir": self.shared_memory,
        }
        config = {
            "env.java.opts.jobmanager": os.environ["JVM_ARGS"],
            "env.java.opts.taskmanager": os.environ["JVM_ARGS"],
            "heartbeat.interval": "500 ms",
            "taskmanager.load-balance.mode": "SLOTS",
            "$internal.dispatcher.client-aliveness-check.interval": "1 s",
            **cluster_config,
        }
        with mock.patch.dict(os.environ, self._variables):
            self.cluster = stack.enter_context(LocalCluster.start(folder / "cluster", 2, 2, config=config))
        self.client = self._start_client()
        stack.callback(lambda: self.client.stop())

    @staticmethod
    @contextmanager
    def open(folder, cluster_config):
        with ExitStack() as stack:
            yield Arena(stack, folder, cluster_config)

    def run(self, workload, folder, strike=None, after=0.0):
        """Call `strike` with a busy worker, once workers have been busy for `after` seconds.

        Returns the outcome, the busy seconds, and whether the strike came before the end.
        """
        self.client.begin(workload, folder)
        started = looked = time.monotonic()
        busy_seconds, struck = 0.0, False
        while not self.client.has_ended(0.05):
            assert looked - started < HANG_SECONDS, f"{workload} hangs"
            workers = [] if struck else self.busy_workers()
            busy_seconds += (time.monotonic() - looked) * bool(workers)
            looked = time.monotonic()
            if strike and workers and busy_seconds >= after:
                with suppress(psutil.NoSuchProcess):
                    strike(workers)
                    struck = True
        return self.client.outcome(), busy_seconds, struck

    def busy_workers(self):
        """The workers that hold a session's ring."""
        supervisors = {int(folder.name.partition("-")[0]) for folder in self.runtime.glob("flink-gpu-*/*-*")}
        busy = []
        for supervisor in sorted(supervisors):
            with suppress(psutil.Error):
                busy += [
                    child for child in psutil.Process(supervisor).children() if self._holds_ring(child.pid)
                ]
        return busy

    def heal(self):
        if not self.client.process.is_alive():
            self.client = self._start_client()
        while len(self.cluster.task_manager_pids) < 2:
            with mock.patch.dict(os.environ, self._variables):
                add_task_manager(self.cluster)

    def leftovers(self):
        """The jobs, processes and files that should be gone when no program runs."""
        collect(self.store)
        managers = self.cluster.task_manager_pids
        found = ["a running job"] * self.cluster.status().running_jobs
        found += [f"the busy worker {worker.pid}" for worker in self.busy_workers()]
        found += self._orphans({*managers, self.cluster.job_manager_pid, self.client.process.pid})
        found += [path for path in self.runtime.iterdir() if int(path.name.split("-")[2]) not in managers]
        found += self.shared_memory.iterdir()
        found += self.disk.glob("tables/generations/*")
        found += self.disk.glob("tables/leases/*.*")
        found += self.store.names()
        found += [path for path in self.disk.rglob("*") if UNFINISHED.fullmatch(path.name)]
        return found

    def clear(self):
        for path in self.disk.iterdir():
            shutil.rmtree(path, ignore_errors=True)

    def _start_client(self):
        return Client(self.cluster.address, self.settings, self._variables)

    def _holds_ring(self, pid):
        places = (str(self.shared_memory), str(self.runtime))
        with suppress(OSError):
            for descriptor in os.scandir(f"/proc/{pid}/fd"):
                target = os.readlink(descriptor)
                if target.startswith(places) and target.endswith("(deleted)"):
                    return True
        return False

    def _orphans(self, owners):
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if self._variables.items() <= process.environ().items():
                    lineage = {process.pid, *(parent.pid for parent in process.parents())}
                    if not lineage & owners or process.status() == psutil.STATUS_STOPPED:
                        yield f"the process {process.pid}: {' '.join(process.cmdline())[:200]}"


@contextmanager
def _mounted(folder):
    """Makes the folder a small file system of its own, and says whether that was allowed."""
    folder.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", folder]
    is_mounted = subprocess.run(command, capture_output=True).returncode == 0
    try:
        yield is_mounted
    finally:
        if is_mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)
