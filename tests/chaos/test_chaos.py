"""Faults at seeded moments: no wrong, lost or doubled row, no hang, and nothing left behind.

A few run by default. `FLINK_GPU_CHAOS=<seed>` runs every fault during every workload.
"""

import itertools
import os
import time
from functools import cache
from random import Random

import numpy as np
import pytest

import flink_gpu as gpu
from flink_gpu.cluster.local import LocalCluster
from tests.chaos import faults
from tests.chaos.arena import HEARTBEAT_SECONDS, Arena
from tests.chaos.workloads import WORKLOADS, X
from tests.support.sessions import eventually
from tests.support.tables import report

pytestmark = [pytest.mark.flink, pytest.mark.cluster, pytest.mark.recovery, pytest.mark.timeout(600)]

SEED = os.environ.get("FLINK_GPU_CHAOS")
GPU_DRIVER = "org.apache.flink.externalresource.gpu.GPUDriverFactory"
SHORT_FORM = [
    ("map_batches", "stopped_worker"),
    ("generator", "full_shared_memory"),
    ("persist", "full_disk"),
    ("streaming", "killed_worker"),
    ("train", "killed_worker"),
    ("streaming", "killed_task_manager"),
    ("write_parquet", "killed_client"),
    ("appending_stream", "killed_worker"),
    ("following_search", "killed_task_manager"),
    ("recommender_on_a_stream", "killed_task_manager"),
]
CASES = list(itertools.product(WORKLOADS, faults.FAULTS)) if SEED else SHORT_FORM


def claiming_one_gpu(folder, discovery):
    """A cluster's options, with which each TaskManager runs the shell command `discovery`."""
    script = folder / "discover.sh"
    script.write_text(f"#!/bin/sh\n{discovery}\n")
    script.chmod(0o755)
    return {
        "external-resources": "gpu",
        "external-resource.gpu.amount": 1,
        "external-resource.gpu.driver-factory.class": GPU_DRIVER,
        "external-resource.gpu.param.discovery-script.path": str(script),
    }


@pytest.fixture(scope="module")
def arena(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chaos")
    two_gpus = claiming_one_gpu(
        folder, f'if mkdir "{folder}/first" 2>/dev/null; then echo 1; else echo 3; fi'
    )
    with Arena.open(folder, two_gpus) as opened:
        yield opened


def test_flinks_external_resource_decides_the_device(make_env, arena):
    t_env = make_env(cluster=arena.cluster.address, config={"gpu.testing.simulated-gpus": 4})
    visible = gpu.udf("INT")(lambda ids: np.full(len(ids), int(os.environ["CUDA_VISIBLE_DEVICES"])))
    rows = gpu.from_numpy(t_env, X)
    seen = set(gpu.to_numpy(rows.select(visible(rows.id).alias("gpu")), "gpu"))
    assert seen <= {1, 3}
    assert {key for key in report(t_env) if "simulated" in key} == {f"sessions.simulated:{n}" for n in seen}


def test_a_task_manager_whose_discovery_failed_takes_no_gpu(make_env, tmp_path):
    config = claiming_one_gpu(tmp_path, "exit 1")
    with LocalCluster.start(tmp_path / "cluster", 1, 1, config=config) as cluster:
        t_env = make_env(1, cluster=cluster.address, config={"gpu.testing.simulated-gpus": 4})
        ids = t_env.sql_query("SELECT 1 AS id")
        negated = gpu.map_batches(ids, np.negative, inputs=["id"], outputs={"id": "INT"}, device="cuda")
        with pytest.raises(gpu.DeviceError, match="gave this TaskManager none"):
            gpu.to_arrow(negated)


@cache
def without_faults(arena, name):
    """The right answer, and for how long workers are busy finding it."""
    if not SEED and WORKLOADS[name].expected is not None:
        return WORKLOADS[name].expected, 1.0
    folder = arena.disk / "reference"
    folder.mkdir()
    outcome, seconds, _ = arena.run(name, folder)
    arena.clear()
    assert outcome.error is None, outcome.error
    expected = WORKLOADS[name].expected
    return outcome.result if expected is None else expected, seconds


@pytest.mark.parametrize(("name", "fault_name"), CASES)
def test_a_fault_costs_no_row_and_leaves_nothing(arena, name, fault_name):
    workload, fault = WORKLOADS[name], faults.FAULTS[fault_name]
    if fault in faults.FILLING and not arena.can_fill:
        pytest.skip("mounting a small file system needs root")
    arena.heal()
    arena.clear()
    random = Random(f"{SEED} {name} {fault_name}")
    expected, seconds = without_faults(arena, name)

    after, struck = seconds * random.uniform(0.1, 0.9), False
    for attempt in range(6):
        folder = arena.disk / f"run-{attempt}"
        folder.mkdir()
        with fault(arena, random) as strike:
            outcome, seconds, struck = arena.run(name, folder, strike, after)
        if struck:
            break
        after = seconds * random.uniform(0, 0.7)
    assert struck, outcome.error or "the workload always ended first"
    print(f"struck after {after:.2f} s:", outcome.error or "it went on")

    if outcome.error is not None:
        assert outcome.is_clear, outcome.error
        must_survive = fault is faults.full_shared_memory or (
            workload.recovers and fault in faults.LOST_PROCESSES
        )
        assert not must_survive, outcome.error
        arena.heal()
        eventually(lambda: arena.cluster.status().running_jobs == 0, 90)
        outcome, _, _ = arena.run(name, folder)
        assert outcome.error is None, outcome.error
    np.testing.assert_allclose(outcome.result, expected, rtol=0, atol=workload.tolerance)
    assert_nothing_is_left(arena)


@pytest.mark.skipif(not SEED, reason="it waits out two heartbeat timeouts; make chaos runs it")
def test_a_job_lasts_as_long_as_its_client(arena):
    arena.heal()
    arena.client.begin("endless", arena.disk)
    eventually(arena.busy_workers, 90)
    assert not arena.client.has_ended(HEARTBEAT_SECONDS + 5)
    arena.client.stop()
    eventually(lambda: arena.cluster.status().running_jobs == 0, HEARTBEAT_SECONDS + 30)
    assert_nothing_is_left(arena)


def assert_nothing_is_left(arena):
    deadline = time.monotonic() + 30
    while (leftovers := arena.leftovers()) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert leftovers == []
