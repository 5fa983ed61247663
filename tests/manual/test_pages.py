"""The manual's code blocks run as they are written, each page's in order."""

import re
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pyflink
import pytest
from typer.testing import CliRunner

import flink_gpu as gpu
from flink_gpu.cli.main import app
from flink_gpu.operators.java import jar_path
from tests.manual import givens

pytestmark = [pytest.mark.manual, pytest.mark.flink, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]
# These pages' commands need Docker or the default port. tests/cluster and tests/image run their like.
NEED_A_CLUSTER = {"cluster.md", "docker.md", "kubernetes.md"}
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if page.name not in NEED_A_CLUSTER
]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    # The SQL client takes over the terminal. tests/deployments runs it.
    return [shlex.split(line, comments=True)[1:] for line in lines if re.match("flink-gpu (?!sql)", line)]


def pages_with(found):
    return pytest.mark.parametrize("page", list(filter(found, PAGES)), ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def given_files(as_a_user, monkeypatch):
    givens.write_all()
    monkeypatch.setattr(gpu.datasets, "download", givens.download)


@pages_with(lambda page: blocks(page, "python"))
def test_python_blocks(page, monkeypatch):
    # As in a script, what the blocks define is pickled by value.
    script = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", script)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), vars(script))
    assert "gpu" in vars(script)


@pages_with(commands)
def test_commands(page, t_env):
    gpu.persist(gpu.from_numpy(t_env, [[1.0]]), "points")
    for arguments in commands(page):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, (arguments, result.output)


@pytest.mark.parametrize("with_encoder, expected", [(False, [20, 20, 3, 200, 40]), (True, [2])])
def test_sql_blocks(make_env, tmp_path, with_encoder, expected):
    t_env = make_env(1)
    t_env.add_python_file(str(ROOT / "examples" / "java" / "features.py"))
    vectors = gpu.read_vectors(t_env, "base-1.fvecs")
    for view in [
        f"source AS SELECT id, vector AS embedding FROM {vectors}",
        "queries AS SELECT id AS query_id, embedding AS query_vector FROM source",
        "points AS SELECT id, embedding AS v, embedding AS point FROM source",
        "changing_documents AS SELECT * FROM (VALUES (1, 'Bread'), (2, 'Bicycles')) AS t (id, title)",
    ]:
        t_env.execute_sql(f"CREATE VIEW {view}")
    # The first block prepares the SQL client, where tests/sql/test_cluster.py runs it.
    _, *found = blocks(ROOT / "docs" / "sql.md", "sql")
    script = "".join(block for block in found if (givens.ENCODER in block) == with_encoder)
    if with_encoder:
        script = script.replace(givens.ENCODER, givens.downloaded_encoder())
    assert rows_selected(t_env, script.replace("/shared", str(tmp_path))) == expected


def test_the_calls_of_algorithms(make_env, tmp_path):
    t_env = make_env(1)
    gpu.persist(t_env.sql_query("SELECT * FROM (VALUES (1, 2), (2, 3), (4, 3)) AS t (head, tail)"), "links")
    gpu.persist(gpu.read_vectors(t_env, "base-1.fvecs"), "points")
    script = "".join(blocks(ROOT / "docs" / "algorithms.md", "sql"))
    assert rows_selected(t_env, script.replace("/shared", str(tmp_path))) == [3, 20]


def rows_selected(t_env, script):
    counts = []
    for statement in script.split(";")[:-1]:
        if statement.strip().startswith("SELECT"):
            counts.append(gpu.to_arrow(t_env.sql_query(statement)).num_rows)
        else:
            t_env.execute_sql(statement).wait()
    return counts


def test_java_blocks_compile(tmp_path):
    packages = ["streaming.api.datastream", "streaming.api.environment", "table.api", "table.data"]
    packages += ["table.runtime.typeutils", "table.types.logical"]
    source = tmp_path / "Page.java"
    source.write_text(
        "".join(f"import org.apache.flink.{package}.*;\n" for package in packages)
        + f"""import org.flinkgpu.api.*;
        class Page {{
          void run(float[][] matrix, Table queries, Table links, Table points, StreamExecutionEnvironment env,
                   java.util.List<RowData> items, RowType rowType) throws Exception {{
            {"".join(block for page in reversed(PAGES) for block in blocks(page, "java"))}
          }}
        }}"""
    )
    classpath = f"{jar_path()}:{Path(pyflink.__file__).parent / 'lib'}/*"
    done = subprocess.run(["javac", "-proc:none", "-cp", classpath, source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
