"""Embedded Flink stays up between jobs, and each job still gets the cluster that it asks for."""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest
from pyflink.common import JobStatus
from pyflink.java_gateway import get_gateway

import flink_gpu as gpu
from flink_gpu.operators.flink_config import flink_home
from flink_gpu.operators.gang import run_gang
from flink_gpu.operators.java import check_java, jar_path, java_flags
from tests.support.sessions import eventually

pytestmark = pytest.mark.flink


def ports():
    """Each cluster has its own."""
    jvm = psutil.Process(get_gateway().jvm.ProcessHandle.current().pid())
    return {link.laddr.port for link in jvm.net_connections() if link.status == "LISTEN"}


def with_tables(t_env):
    connectors = {"endless": "datagen', 'rows-per-second' = '1", "nowhere": "blackhole"}
    for name, connector in connectors.items():
        t_env.execute_sql(f"CREATE TABLE {name} (n INT) WITH ('connector' = '{connector}')")
    return t_env


def test_calls_and_the_users_own_jobs_start_no_cluster_after_their_first(make_env):
    t_env = with_tables(make_env())
    points = gpu.from_numpy(t_env, np.ones((10, 2)))

    def jobs():
        t_env.execute_sql("INSERT INTO nowhere VALUES (1)").wait()
        assert gpu.linalg.Matrix.from_rows(points).sum() == 20
        assert len(gpu.to_numpy(points.filter(points.id < 3))) == 3
        with pytest.raises(gpu.FunctionError):
            gpu.to_arrow(gpu.map_batches(points, lambda n: 1 / 0, inputs=["id"], outputs={"out": "INT"}))
        return ports()

    first = jobs()
    assert jobs() <= first


def test_a_repeated_query_loads_and_compiles_nothing_again(t_env):
    t_env.create_temporary_view("repeated", gpu.from_numpy(t_env, np.ones((10, 2))))
    classes = get_gateway().jvm.java.lang.management.ManagementFactory.getClassLoadingMXBean()

    def loaded_by_a_query():
        before = classes.getTotalLoadedClassCount()
        gpu.to_arrow(t_env.sql_query("SELECT id + 1 AS n, VEC_DOT(vector, vector) AS s FROM repeated"))
        return classes.getTotalLoadedClassCount() - before

    if (
        not get_gateway()
        .jvm.ClassLoader.getSystemClassLoader()
        .getResource("org/flinkgpu/GpuException.class")
    ):
        pytest.skip("PyFlink started this JVM by itself, without the jar on its class path")
    # Java generates a class for each method that has been called 16 times by reflection.
    assert any(loaded_by_a_query() == 0 for _ in range(24))


def test_jobs_that_overlap_do_not_wait_for_one_anothers_slots(make_env):
    t_env = with_tables(make_env(1, streaming=True))
    with ExitStack() as running:
        for _ in range(2):
            job = t_env.execute_sql("INSERT INTO nowhere SELECT n FROM endless").get_job_client()
            running.callback(lambda job=job: job.cancel().result())
        with t_env.execute_sql("SELECT 1 + 1").collect() as rows:
            assert [row[0] for row in rows] == [2]


def test_a_job_does_not_get_the_slots_of_an_earlier_one(make_env):
    def ranks(**config):
        t_env = make_env(config={"gpu.gang.slot-timeout": "1 s", **config})
        return run_gang(lambda gang: gang.rank, name="ranks", t_env=t_env, workers=2, device="cpu").values

    assert ranks() == [0, 1]
    with pytest.raises(gpu.GangError, match="needs 2 slots at once, but the cluster has 1"):
        ranks(**{"taskmanager.numberOfTaskSlots": 1})


def test_a_job_runs_after_the_temporary_folder_was_emptied(make_env, tmp_path):
    t_env = make_env(config={"io.tmp.dirs": tmp_path})
    rows = gpu.from_numpy(t_env, np.ones((3, 1)))
    for _ in range(2):
        assert gpu.to_numpy(rows.order_by(rows.id.desc), "id").tolist() == [2, 1, 0]
        for folder in filter(Path.is_dir, tmp_path.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)


def test_a_client_knows_how_its_job_ended_long_after_the_cluster_forgot(make_env):
    t_env = with_tables(make_env(1, streaming=True))
    cancelled = t_env.execute_sql("INSERT INTO nowhere SELECT n FROM endless").get_job_client()
    cancelled.cancel().result()
    eventually(lambda: cancelled.get_job_status().result() == JobStatus.CANCELED)
    results = [t_env.execute_sql("INSERT INTO nowhere VALUES (1)") for _ in range(3)]
    for result in results:
        result.wait()
    assert {result.get_job_client().get_job_status().result() for result in results} == {JobStatus.FINISHED}
    assert cancelled.get_job_status().result() == JobStatus.CANCELED


def test_a_cluster_keeps_no_record_of_each_job(make_env):
    t_env, pid = with_tables(make_env(1)), get_gateway().jvm.ProcessHandle.current().pid()
    jcmd = Path(check_java()[0]).resolve().with_name("jcmd")

    def records_after(jobs):
        for _ in range(jobs):
            t_env.execute_sql("INSERT INTO nowhere VALUES (1)").wait()
        histogram = subprocess.check_output([jcmd, str(pid), "GC.class_histogram"], text=True)
        kinds = r"EmbeddedLeaderService|ApplicationResultEntry|JobResultEntry|ArchivedExecutionGraph"
        return sum(map(int, re.findall(rf"(\d+) +\d+ +\S+\.(?:{kinds})$", histogram, re.MULTILINE)))

    assert (early := records_after(2)) > 0 and records_after(20) < early + 10


def test_closed_clusters_give_their_buffers_back(make_env):
    t_env, jvm = with_tables(make_env(1)), get_gateway().jvm
    process = psutil.Process(jvm.ProcessHandle.current().pid())

    def run_on_new_clusters(numbers):
        for number in numbers:
            t_env.get_config().set("gpu.batch.max-rows", str(number))
            t_env.execute_sql("INSERT INTO nowhere VALUES (1)").wait()

    run_on_new_clusters(range(100, 106))
    before = process.memory_info().rss
    run_on_new_clusters(range(106, 118))
    eventually(lambda: process.memory_info().rss < before + (300 << 20))


def test_a_new_environment_does_not_pile_its_class_loader_on_the_last():
    def depth():
        gpu.environment(1)
        loader, count = get_gateway().jvm.Thread.currentThread().getContextClassLoader(), 0
        while (loader := loader.getParent()) is not None:
            count += 1
        return count

    first, *later = (depth() for _ in range(4))
    assert max(later) <= first


def test_a_port_that_the_user_chose_is_free_again_after_the_job(make_env):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    t_env = with_tables(make_env(1, config={"rest.bind-port": port}))
    t_env.execute_sql("INSERT INTO nowhere VALUES (1)").wait()
    eventually(lambda: port not in ports())


JAVA = """
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.*;

public class Program {
  public static void main(String[] arguments) throws Exception {
    Configuration settings = new Configuration();
    for (String key : "rest.bind-address jobmanager.bind-host taskmanager.bind-host".split(" ")) {
      settings.setString(key, "127.0.0.1");
    }
    TableEnvironment tables = TableEnvironment.create(settings);
    org.flinkgpu.api.Gpu.on(tables);
    tables.executeSql("CREATE TABLE shown (n INT) WITH ('connector' = 'print', 'sink.parallelism' = '1')");
    tables.executeSql("INSERT INTO shown VALUES (1)").await();
    tables.executeSql("INSERT INTO shown VALUES (2)");
  }
}
"""


def test_a_java_program_ends_when_its_main_method_and_its_last_job_have(tmp_path):
    (tmp_path / "Program.java").write_text(JAVA)
    path = ["-cp", f"{jar_path()}:{flink_home() / 'lib'}/*:{tmp_path}"]
    subprocess.run(["javac", "-proc:none", *path, tmp_path / "Program.java"], check=True)
    command = ["java", *java_flags().split(), *path, "Program"]
    assert subprocess.check_output(command, text=True, timeout=120).split()[-2:] == ["+I[1]", "+I[2]"]


PYTHON = """
import os, sys, psutil, flink_gpu as gpu
from pyflink.java_gateway import get_gateway
t_env = gpu.environment(1, config={"gpu.persist.dir": sys.argv[1], "io.tmp.dirs": sys.argv[2]})
gpu.to_arrow(t_env.from_elements([(1,)], ["n"]))
jvm = psutil.Process(get_gateway().jvm.ProcessHandle.current().pid())
print(sum(part.path.endswith(".jsa") and sys.argv[3] in part.path for part in jvm.memory_maps()))
"""


def test_a_second_program_uses_the_first_ones_classes_and_neither_leaves_files(tmp_path):
    folders = [tmp_path / name for name in ("tables", "scratch", "cache", "log")]
    for folder in folders:
        folder.mkdir()
    variables = os.environ | {"XDG_CACHE_HOME": str(folders[2]), "FLINK_LOG_DIR": str(folders[3])}
    command = [sys.executable, "-c", PYTHON, *folders]
    assert [subprocess.check_output(command, env=variables, timeout=120) for _ in range(2)] == [
        b"0\n",
        b"1\n",
    ]
    assert not [path for path in folders[1].rglob("*") if path.is_file() or "minicluster" in path.name]
    assert "reached terminal state FINISHED" in next(folders[3].iterdir()).read_text()
