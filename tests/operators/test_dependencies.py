"""What a job ships for its functions, and where their output goes."""

import logging
import os
import sys
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pytest

import flink_gpu as gpu
from tests.support.sessions import eventually

pytestmark = pytest.mark.flink


def result_of(t_env, fn):
    rows = gpu.from_arrow(t_env, pa.table({"id": [0]}))
    return gpu.to_arrow(gpu.map_batches(rows, fn, inputs=["id"], outputs={"y": "STRING"}))["y"][0].as_py()


def zipped(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return str(path)


def test_a_changed_archive_reaches_the_next_job(make_env, tmp_path):
    t_env = make_env(1)
    t_env.add_python_archive(str(tmp_path / "model.zip"), "model")
    with pytest.raises(gpu.UsageError, match=r"python\.archives .* cannot be read"):
        result_of(t_env, lambda ids: [""])
    for version in "12":
        zipped(tmp_path / "model.zip", {"version.txt": version})
        assert result_of(t_env, lambda ids: [Path("model/version.txt").read_text()]) == version


def test_a_job_that_only_scans_a_persisted_table_ships_its_archives(make_env, tmp_path):
    t_env = make_env(1)
    stored = gpu.from_arrow(t_env, pa.table({"id": [7]}))
    t_env.add_python_archive(zipped(tmp_path / "model.zip", {"version.txt": "1"}))
    with t_env.execute_sql(f"SELECT id + 1 FROM {stored}").collect() as rows:
        assert [row[0] for row in rows] == [8]


@pytest.mark.cluster
def test_an_interpreter_in_an_archive_with_requirements_and_the_log(make_env, cluster, tmp_path):
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nSHIPPED=yes exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    with tarfile.open(tmp_path / "env.tar.gz", "w:gz") as archive:
        archive.add(python, "bin/python")
    (tmp_path / "wheels").mkdir()
    wheel = {
        "tiny_greeting.py": "TEXT = 'hello'",
        "tiny_greeting-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny-greeting\nVersion: 1\n",
        "tiny_greeting-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "tiny_greeting-1.dist-info/RECORD": "",
    }
    zipped(tmp_path / "wheels" / "tiny_greeting-1-py3-none-any.whl", wheel)
    (tmp_path / "requirements.txt").write_text("tiny-greeting\n")
    t_env = make_env(1, cluster=cluster.address, config={"python.executable": "env.tar.gz/bin/python"})
    t_env.add_python_archive(str(tmp_path / "env.tar.gz"))
    t_env.set_python_requirements(str(tmp_path / "requirements.txt"), str(tmp_path / "wheels"))

    def greet(ids):
        import tiny_greeting

        print("printed", "é")
        logging.getLogger("mine").info("noted %d", 1)
        return [f"{tiny_greeting.TEXT} {os.environ['SHIPPED']}"]

    assert result_of(t_env, greet) == "hello yes"

    def lines():
        logs = "".join(file.read_text() for file in cluster.conf_dir.parent.rglob("taskmanager*.log"))
        return [line for line in logs.splitlines() if "org.flinkgpu.functions" in line and "greet" in line]

    eventually(lambda: len(lines()) == 2)
    assert [line.rpartition("] ")[2] for line in lines()] == ["printed é", "mine: noted 1"]
    assert all("[job " in line and "subtask 0" in line for line in lines())
