"""A cluster of its own: with GPUs that Flink hands out, and processes that get killed."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import flink_gpu as gpu
from flink_gpu.operators.cluster import LocalCluster
from flink_gpu.runtime.store import Store
from flink_gpu.runtime.stored import StoredRows
from tests.support.sessions import eventually, is_running
from tests.support.tables import report

pytestmark = [pytest.mark.flink, pytest.mark.cluster]

X = np.random.default_rng(0).random((2000, 4), np.float32)
DRIVER = "org.apache.flink.externalresource.gpu.GPUDriverFactory"
SMALL_PIECES = {"gpu.persist.block-size": "2 kb", "gpu.batch.max-rows": 100}


@pytest.fixture(scope="module")
def own_cluster(tmp_path_factory, tables_folder):
    folder = tmp_path_factory.mktemp("own-cluster")
    script = folder / "discover.sh"
    script.write_text(f'#!/bin/sh\nif mkdir "{folder}/first" 2>/dev/null; then echo 1; else echo 3; fi\n')
    script.chmod(0o755)
    config = {
        "env.java.opts.all": os.environ["JVM_ARGS"],
        "heartbeat.interval": "500 ms",
        "external-resources": "gpu",
        "external-resource.gpu.amount": 1,
        "external-resource.gpu.driver-factory.class": DRIVER,
        "external-resource.gpu.param.discovery-script.path": str(script),
    }
    with LocalCluster.start(folder / "cluster", task_managers=2, slots=1, config=config) as running:
        yield running


def test_flinks_external_resource_decides_the_device(make_env, own_cluster):
    t_env = make_env(cluster=own_cluster.address, config={"gpu.testing.simulated-gpus": 4})
    visible = gpu.train(gpu.from_numpy(t_env, X), lambda ctx: os.environ["CUDA_VISIBLE_DEVICES"], workers=2)
    assert sorted(visible) == ["1", "3"]
    assert {key for key in report(t_env) if key.startswith("sessions.")} <= {
        "sessions.simulated:1",
        "sessions.simulated:3",
    }


CLIENT = """
import pathlib, sys, time, numpy as np, flink_gpu as gpu
address, folder, marker = sys.argv[1:]
config = {"gpu.persist.dir": folder, "gpu.persist.block-size": "1 kb", "gpu.batch.max-rows": 100}
table = gpu.from_numpy(gpu.environment(2, cluster=address, config=config), np.zeros((2000, 1)))
def slowly(ids):
    if 300 in ids:
        pathlib.Path(marker).touch()
    time.sleep(0.1)
    return ids
gpu.persist(gpu.map_batches(table, slowly, inputs=["id"], outputs={"id": "BIGINT"}), "orphan")
"""


def test_after_a_client_is_killed_mid_write_its_table_is_whole_or_absent(own_cluster, tmp_path):
    store, marker = Store(str(tmp_path / "tables")), tmp_path / "writing"
    with subprocess.Popen([sys.executable, "-c", CLIENT, own_cluster.address, store.root, marker]) as client:
        eventually(marker.exists, 150)
        client.kill()
    eventually(lambda: store.collect() or own_cluster.status().running_jobs == 0, 60)
    store.collect()
    tables = [StoredRows(store.manifest(generation)).to_arrow() for generation in store.names().values()]
    assert [table["id"].to_pylist() for table in tables] in ([], [list(range(2000))])
    assert len(os.listdir(tmp_path / "tables" / "generations")) == len(tables)


def test_after_a_task_manager_is_killed_the_table_has_each_row_once(make_env, own_cluster, tmp_path):
    restarts = {"restart-strategy.type": "fixed-delay", "restart-strategy.fixed-delay.attempts": 10}
    t_env = make_env(cluster=own_cluster.address, config=SMALL_PIECES | restarts)
    victim = tmp_path / "victim"

    def lethal(ids):
        if 700 in ids and not victim.exists():
            supervisor = psutil.Process().parent()
            victim.write_text(f"{os.getpid()} {supervisor.pid} {supervisor.ppid()}")
            os.kill(supervisor.ppid(), signal.SIGKILL)
            time.sleep(60)
        return ids

    managers = own_cluster.task_manager_pids
    out = gpu.persist(
        gpu.map_batches(gpu.from_numpy(t_env, X), lethal, inputs=["id"], outputs={"id": "BIGINT"})
    )
    assert gpu.to_numpy(out, "id").tolist() == list(range(len(X)))
    np.testing.assert_array_equal(gpu.to_numpy(out), X)
    dead = [int(pid) for pid in victim.read_text().split()]
    assert dead[-1] in managers and not any(map(is_running, dead))
