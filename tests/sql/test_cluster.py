"""The examples on two TaskManagers, through Flink's own scripts, with only the jar added."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pyflink
import pytest

import flink_gpu as gpu
from flink_gpu.operators.java import jar_path
from tests.sql.helpers import cache_table, fresh, model, not_routed, query, random_rows, vectors, view
from tests.support.flink import FLINK_VERSION
from tests.support.java import example_jar

pytestmark = pytest.mark.cluster

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "java"
FLINK = Path(pyflink.__file__).parent
NEIGHBORS = [
    [str(point), str(neighbor), "1.0" if neighbor == point else "0.99985"]
    for point, neighbors in [(0, [0, 1, 359]), (90, [89, 90, 91])]
    for neighbor in neighbors
]


@pytest.fixture
def run(cluster, tmp_path):
    def run_script(script, *arguments, **variables):
        environment = {
            **os.environ,
            "FLINK_HOME": str(FLINK),
            "FLINK_CONF_DIR": str(cluster.conf_dir),
            "FLINK_LOG_DIR": str(tmp_path),
            **variables,
        }
        command = ["bash", FLINK / "bin" / script, *arguments]
        done = subprocess.run(
            command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == 0 and "[ERROR]" not in done.stdout, done.stdout + done.stderr
        return done.stdout

    return run_script


def printed_rows(output):
    return [
        re.findall(r"[\d.]+", line) for line in output.splitlines() if re.fullmatch(r"\|[ \d.|]+\|", line)
    ]


@pytest.fixture
def opt_folder(tmp_path):
    """Flink's opt/ as its distribution has it. The pip package lacks a jar that sql-client.sh needs."""
    gateway = EXAMPLE.glob(f"target/flink-sql-gateway-{FLINK_VERSION}.jar")
    jars = {jar.name: jar for jar in [*gateway, *FLINK.glob("opt/*.jar")]}
    if not any("sql-gateway" in name for name in jars):
        pytest.skip(f"no flink-sql-gateway {FLINK_VERSION}; `mvn verify` or `make test-flink-2.2` fetches it")
    (tmp_path / "opt").mkdir()
    for name, jar in jars.items():
        (tmp_path / "opt" / name).symlink_to(jar)
    return tmp_path / "opt"


def test_the_sql_client(opt_folder, run, cluster, tmp_path):
    script = tmp_path / "script.sql"
    starved = """SHOW JOBS;
        SET 'execution.target' = 'remote';
        SET 'execution.runtime-mode' = 'streaming';
        EXPLAIN SELECT * FROM ML_PREDICT(TABLE points, MODEL standardize, DESCRIPTOR(point),
        MAP['max-concurrent-operations', '10']);"""
    script.write_text((ROOT / "examples" / "vector_search.sql").read_text() + starved)
    options = ["-hist", tmp_path / "history", "-Dparallelism.default=4", "-Dexecution.target=gpu-remote"]
    variables = {"FLINK_OPT_DIR": str(opt_folder), "HADOOP_CLASSPATH": str(jar_path())}

    output = run("sql-client.sh", "--jar", jar_path(), "-f", script, *options, **variables)

    assert printed_rows(output) == [*NEIGHBORS, ["0.0", "180.0"]]
    example, _, explained = output.partition("180.0")
    assert "calls in flight" not in example
    assert "FINISHED" in explained
    insert = re.search(r"(\w{32}) \| +insert-into\S+directions", explained)[1]
    vertices = cluster.ask(f"/jobs/{insert}")["vertices"]
    assert any("GPU[" in vertex["name"] for vertex in vertices)
    assert "ML_PREDICT may have only 10 calls in flight" in explained


def test_embeddings_in_sql_alone(opt_folder, run, tmp_path):
    script = (
        (ROOT / "examples" / "graph_embeddings.sql").read_text().replace("'examples/", f"'{ROOT}/examples/")
    )
    (tmp_path / "script.sql").write_text(script.replace("animal-model", str(tmp_path / "model")))
    options = ["-hist", tmp_path / "history", "-Dexecution.target=gpu-remote"]
    variables = {"FLINK_OPT_DIR": str(opt_folder), "HADOOP_CLASSPATH": str(jar_path())}

    output = run("sql-client.sh", "--jar", jar_path(), "-f", tmp_path / "script.sql", *options, **variables)

    assert set(re.findall(r"\| +wolf \| +(\w+)", output)) == {"wolf", "fox", "lynx"}
    assert set(re.findall(r"\| +eagle \| +(\w+)", output)) == {"eagle", "falcon", "vulture"}


def test_the_sql_client_says_what_its_class_path_lacks(opt_folder, run, tmp_path):
    script = tmp_path / "script.sql"
    script.write_text("SET 'execution.target' = 'gpu-remote';\nLOAD MODULE gpu;\n")
    arguments = ["--jar", jar_path(), "-f", script, "-hist", tmp_path / "history"]
    with pytest.raises(AssertionError, match="Start the client with the jar in HADOOP_CLASSPATH"):
        run("sql-client.sh", *arguments, FLINK_OPT_DIR=str(opt_folder))


def test_flink_run(run, tmp_path, cluster_env):
    options = ["-p", "4", "-C", jar_path().as_uri(), "-Dpython.files=examples/java/features.py"]

    output = run("flink", "run", *options, example_jar(tmp_path))

    assert printed_rows(output) == NEIGHBORS
    corpus = gpu.persisted(cluster_env, "similar-items")
    angles = np.radians(np.arange(360))
    expected = np.stack([0.6 * np.cos(angles), 0.8 * np.cos(angles), np.sin(angles)], axis=1)
    np.testing.assert_allclose(gpu.to_numpy(corpus, order_by="id"), expected, atol=1e-5)
    gpu.unpersist(corpus)


def test_a_call_in_a_catalog_of_a_statement_runs_where_the_queries_do(cluster, cluster_env, tables_folder):
    t_env, (host, port) = not_routed(tables_folder), cluster.address.split(":")
    for key, value in {"execution.target": "remote", "rest.address": host, "rest.port": port}.items():
        t_env.get_config().set(key, value)
    edges = gpu.persist(cluster_env.from_elements([(1, 2)], ["head", "tail"]), name := fresh("edges"))
    t_env.execute_sql("CREATE CATALOG gpu WITH ('type' = 'gpu')")

    t_env.execute_sql(f"CALL gpu.sys.connected_components('{name}', '{name}')")

    assert "connected_components" in [job["name"] for job in cluster.ask("/jobs/overview")["jobs"]]
    assert gpu.to_numpy(gpu.persisted(cluster_env, name), "component").tolist() == [1, 1]
    gpu.unpersist(edges)


def test_streaming_models_and_aggregates_from_python(make_env, cluster, tmp_path):
    t_env = make_env(4, streaming=True, cluster=cluster.address)
    matrix, weights = random_rows(8000, 4), random_rows(4, 64, seed=1)
    np.save(tmp_path / "w.npy", weights)
    name = model(t_env, "v ARRAY<FLOAT>", "y ARRAY<FLOAT>", weights=tmp_path / "w.npy")
    table, source = cache_table(t_env, "y ARRAY<FLOAT>"), view(t_env, v=vectors(matrix))
    t_env.execute_sql(
        f"INSERT INTO {table} SELECT y FROM ML_PREDICT(TABLE {source}, MODEL {name}, DESCRIPTOR(v))"
    ).wait()

    batch = make_env(4, cluster=cluster.address)
    reader = cache_table(batch, "y ARRAY<FLOAT>", name=table)
    [found] = query(batch, f"SELECT GPU_COVARIANCE(y) AS c FROM {reader}", None)["c"].to_pylist()

    np.testing.assert_allclose(found, np.cov((matrix.astype(np.float64) @ weights).T), atol=1e-4)
