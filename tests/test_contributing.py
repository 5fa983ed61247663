"""CONTRIBUTING.md's worked examples, carried out on a copy of the package."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytestmark = [pytest.mark.flink, pytest.mark.xdist_group("contributing")]
ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "CONTRIBUTING.md").read_text()
PROGRAM = """
import json
import pyarrow as pa, pyarrow.feather
import flink_gpu as gpu
from tests.embeddings.reference import families

t_env, found = gpu.environment(2, config={{"gpu.persist.dir": "tables"}}), {{"package": gpu.__file__}}
prices = pa.table({{"item": range(1000), "price": [float(n * n) for n in range(1000)]}})
table = gpu.persist(gpu.from_arrow(t_env, prices), "prices")
{python}
found["python"] = figures, gpu.to_arrow(result).sort_by("item")["centered"].to_pylist()
gpu.unpersist(result)
with t_env.execute_sql({sql!r}).collect() as rows:
    figures = {{row[0]: row[2] for row in rows}}
result = t_env.sql_query("SELECT * FROM gpu.sys.centered")
found["sql"] = figures, gpu.to_arrow(result).sort_by("item")["centered"].to_pylist()

edges = gpu.from_arrow(t_env, families(4, 6)[0])
found["losses"] = [epoch.loss for epoch in gpu.embeddings.train(edges, "shift", dim=16, epochs=20).history]

pyarrow.feather.write_feather(prices, "prices.arrow", chunksize=300)
found["is_read"] = gpu.to_arrow(gpu.read_arrow(t_env, "prices.arrow")).sort_by("item").equals(prices)
json.dump(found, open("found.json", "w"))
"""


def blocks(language):
    return [textwrap.dedent(block) for block in re.findall(rf"(?ms)^ *```{language}\n(.*?)^ *```", PAGE)]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    home = tmp_path_factory.mktemp("contributing")
    shutil.copytree(ROOT / "flink_gpu", home / "flink_gpu")
    shutil.copytree(
        ROOT / "java-bridge", home / "java-bridge", ignore=shutil.ignore_patterns("target", "test")
    )
    calls = []
    for block in blocks("python"):
        if named := re.match(r"# (flink_gpu/\S+)", block):
            with (home / named[1]).open("a") as file:
                file.write(block)
        else:
            calls.append(block)
    names = home / "flink_gpu" / "__init__.py"
    names.write_text(names.read_text().replace('"read_csv",', '"read_arrow", "read_csv",'))
    (home / "program.py").write_text(PROGRAM.format(python="".join(calls), sql=blocks("sql")[0].strip(";\n")))
    variables = os.environ | {"PYTHONPATH": f"{home}:{ROOT}", "XDG_CACHE_HOME": str(home / "cache")}
    resources, jar = home / "java-bridge/src/main/resources", home / "flink_gpu/jars/flink-gpu.jar"
    for command in (
        [sys.executable, "java-bridge/declare.py"],
        # Of all that `make jar` would rebuild, Python and SQL need only this.
        ["jar", "--update", "--file", jar, "-C", resources, "org/flinkgpu/algorithms.json"],
        [sys.executable, "program.py"],
    ):
        done = subprocess.run(command, cwd=home, env=variables, capture_output=True, text=True, timeout=150)
        assert done.returncode == 0, done.stderr
    results = json.loads((home / "found.json").read_text())
    assert Path(results["package"]).is_relative_to(home)
    return results


@pytest.mark.parametrize("language", ["python", "sql"])
def test_an_algorithm_in_one_file_runs_on_two_ranks(found, language):
    figures, centered = found[language]
    mean = sum(n * n for n in range(1000)) / 1000
    assert figures == {"mean": mean, "ranks": 2} and centered == [n * n - mean for n in range(1000)]


def test_a_decoder_in_one_class_learns(found):
    assert found["losses"][-1] < 0.7 * found["losses"][0]


def test_a_new_format_is_read_by_the_workers(found):
    assert found["is_read"]
