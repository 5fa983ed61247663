"""An environment bears threads and Ctrl-C, and other users of the machine cannot run code in it."""

import http.client
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pyarrow as pa
import pytest
from py4j.java_gateway import GatewayParameters, JavaGateway
from py4j.protocol import Py4JError
from pyflink.java_gateway import get_gateway

import flink_gpu as gpu
from flink_gpu.operators.gang import run_gang
from tests.support.sessions import eventually

pytestmark = pytest.mark.flink


def plus(t_env, rows, step):
    query = t_env.sql_query(f"SELECT a.id FROM {rows} a JOIN {rows} b ON a.id = b.id WHERE a.id = 0")
    mapped = gpu.map_batches(query, lambda ids: ids + step, inputs=["id"], outputs={"y": "BIGINT"})
    return gpu.to_arrow(mapped.filter(mapped.y >= 0))["y"].to_pylist()


def waiting(t_env, folder):
    """A table whose job makes the file `started`, and runs until there is a file `go`."""

    def wait(ids):
        (folder / "started").touch()
        while not (folder / "go").exists():
            time.sleep(0.02)
        return ids

    return gpu.map_batches(t_env.from_elements([(1,)], ["id"]), wait, inputs=["id"], outputs={"id": "BIGINT"})


@contextmanager
def interrupted_when(condition):
    def interrupt():
        eventually(condition)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        yield


def jvm():
    return psutil.Process(get_gateway().jvm.java.lang.ProcessHandle.current().pid())


def ports():
    return {link.laddr.port for link in jvm().net_connections() if link.status == "LISTEN"}


def test_several_threads_plan_and_run_at_once(t_env):
    rows = gpu.from_arrow(t_env, pa.table({"id": range(10)}))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda step: plus(t_env, rows, step), range(6))) == [[n] for n in range(6)]


def in_step(work, rounds):
    """Have four threads begin each round of `work(thread, round)` together."""
    start = threading.Barrier(4)

    def run(thread):
        for turn in range(rounds):
            try:
                start.wait()
                work(thread, turn)
            except threading.BrokenBarrierError:
                return
            except Exception:
                start.abort()
                raise

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(run, range(4)))


def test_threads_that_name_one_table_at_once_all_find_it(make_env):
    t_env = make_env()
    rows = gpu.from_arrow(t_env, pa.table({"id": range(10)}))
    tables = [rows.fetch(count + 1) for count in range(100)]
    in_step(lambda _, turn: t_env.from_path(str(tables[turn])), len(tables))
    assert len(t_env.list_temporary_views()) == len(tables)


def test_threads_that_create_list_and_drop_names_at_once_lose_none(make_env):
    t_env = make_env()
    rows = gpu.from_arrow(t_env, pa.table({"id": range(10)}))
    same = gpu.udf("BIGINT")(lambda ids: ids)

    def use(thread, turn):
        view, temporary, function = (f"{kind}_{thread}_{turn}" for kind in "vtf")
        t_env.execute_sql(f"CREATE VIEW {view} AS SELECT 1")
        t_env.create_temporary_view(temporary, rows)
        t_env.create_temporary_function(function, same)
        assert {view, temporary} <= set(t_env.list_tables())
        assert function in t_env.list_user_defined_functions()
        t_env.execute_sql(f"DROP VIEW {view}")
        assert t_env.drop_temporary_view(temporary) and t_env.drop_temporary_function(function)

    in_step(use, 100)
    assert t_env.list_tables() == t_env.list_user_defined_functions() == []


@pytest.mark.parametrize("moment", ["starting", "running", "in a call of PyFlink's"])
def test_ctrl_c_ends_the_job_and_the_environment_goes_on(t_env, tmp_path, moment):
    rows, before = gpu.from_arrow(t_env, pa.table({"id": range(10)})), ports()
    table, started = waiting(t_env, tmp_path), (tmp_path / "started").exists
    threads = {thread.id for thread in jvm().threads()}
    process = jvm()
    if moment == "in a call of PyFlink's":
        result = table.execute()
        with interrupted_when(started):
            result.get_job_client().get_job_execution_result().result()
        result.get_job_client().cancel()
    else:
        is_starting = lambda: len({thread.id for thread in process.threads()} - threads) > 3  # noqa: E731
        with interrupted_when(started if moment == "running" else is_starting):
            gpu.to_arrow(table)
    assert plus(t_env, rows, 5) == [5]
    eventually(lambda: ports() <= before)


def answers_http(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=2)
    try:
        connection.request("GET", "/jobs")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


@pytest.mark.parametrize("is_served", [False, True])
@pytest.mark.parametrize(
    "run", [gpu.to_arrow, lambda table: list(table.execute().collect())], ids=["ours", "Flink's"]
)
def test_an_embedded_jobs_rest_port_answers_only_if_asked_to(make_env, tmp_path, is_served, run):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = (
        {"gpu.embedded.web-interface": True, "rest.port": port} if is_served else {"rest.bind-port": port}
    )
    table = waiting(make_env(1, config=config), tmp_path)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run, table)
        try:
            eventually((tmp_path / "started").exists)
            assert port in ports() and answers_http(port) == is_served
        finally:
            (tmp_path / "go").touch()
        assert len(job.result()) == 1


def test_the_jvm_takes_no_call_without_the_programs_token(t_env):
    stranger = JavaGateway(gateway_parameters=GatewayParameters(port=get_gateway().gateway_parameters.port))
    with pytest.raises(Py4JError):
        stranger.jvm.java.lang.System.nanoTime()
    stranger.close()


def test_a_result_that_someone_else_wrote_is_not_unpickled(t_env, tmp_path):
    class Planted:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    planted = pickle.dumps(Planted())

    def body(gang):
        write = type(gang._files).write
        object.__setattr__(
            gang._files, "write", lambda name, _: write(gang._files, name, bytes(32) + planted)
        )
        return bytes(2 << 20)  # A smaller result would not pass through the folder.

    with pytest.raises(gpu.StorageError, match="was not written by this job"):
        run_gang(body, name="planting", t_env=t_env, workers=1)
    assert not (tmp_path / "ran").exists()


def test_a_huge_message_is_cut_short(t_env):
    def fail(ids):
        raise ValueError("begins " + "x" * 21_000_000 + " ends")

    table = gpu.map_batches(t_env.from_elements([(1,)], ["id"]), fail, inputs=["id"], outputs={"y": "INT"})
    with pytest.raises(
        gpu.FunctionError, match=r"(?s)ValueError: begins x+ \[.* left out .*\] x+ ends\n.*in fail"
    ) as error:
        gpu.to_arrow(table)
    assert len(str(error.value)) < 10_000


def test_a_class_reads_its_file_again_in_each_job_and_once_in_one(t_env, tmp_path):
    class Scale:
        def __init__(self):
            self.factor = int((tmp_path / "factor").read_text())
            with (tmp_path / "builds").open("a") as builds:
                builds.write("+")

        def __call__(self, ids):
            return ids * self.factor

    rows, options = (
        gpu.from_arrow(t_env, pa.table({"id": [1] * 4})),
        {"inputs": ["id"], "outputs": {"y": "BIGINT"}},
    )
    t_env.create_temporary_function("scaled_by_file", gpu.udf("BIGINT")(Scale))
    tables = [
        gpu.map_batches(rows, Scale, **options),
        t_env.sql_query(f"SELECT scaled_by_file(id) AS y FROM {rows}"),
        gpu.map_batches(rows, Scale, keep=True, **options),
    ]
    for factor in (2, 100):
        (tmp_path / "factor").write_text(str(factor))
        assert [set(gpu.to_numpy(table, "y")) for table in tables] == [{factor}, {factor}, {2}]
    assert len((tmp_path / "builds").read_text()) == 5


def test_a_command_takes_options_from_one_line_of_yaml_and_from_its_flags(tmp_path):
    (tmp_path / "config.yaml").write_text(f"gpu.persist.dir: {tmp_path / 'from-file'}\n")
    (tmp_path / "edges.tsv").write_text("a\tb\nb\tc\n")
    command = [
        sys.executable,
        "-m",
        "flink_gpu.cli.main",
        "embed",
        "preprocess",
        "edges.tsv",
        "--output",
        "graph",
    ]
    variables = {**os.environ, "FLINK_CONF_DIR": str(tmp_path)}
    done = subprocess.run(
        [*command, "-D", "gpu.device=cpu"], cwd=tmp_path, env=variables, capture_output=True
    )
    assert done.returncode == 0 and (tmp_path / "from-file" / "generations").exists(), done.stderr
