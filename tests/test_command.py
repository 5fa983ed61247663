import zipfile

import pytest
from typer.testing import CliRunner

import flink_gpu as gpu
from flink_gpu.cli.main import app

run = CliRunner(env={"COLUMNS": "200"}).invoke


def test_doctor_tries_a_worker_and_lists_the_devices():
    result = run(app, ["doctor"])
    assert result.exit_code == 0, result.output
    assert "ran torch on" in result.output and all(device.name in result.output for device in gpu.devices())


def test_doctor_fails_with_the_fix_where_java_is_missing(monkeypatch, tmp_path):
    from flink_gpu.cli import doctor

    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    monkeypatch.setattr(doctor, "check_java", doctor.check_java.__wrapped__)
    result = run(app, ["doctor"])
    assert result.exit_code == 1 and "Install a JDK 17" in result.output


@pytest.mark.parametrize(("version", "verdict"), [("2.1.1", "error"), ("2.2.1", "ok"), ("2.30.0", "error")])
def test_doctor_knows_which_flinks_will_do(version, verdict, monkeypatch, tmp_path):
    (tmp_path / f"apache_flink-{version}.dist-info").mkdir()
    (tmp_path / f"apache_flink-{version}.dist-info" / "METADATA").write_text(
        f"Name: apache-flink\nVersion: {version}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    (line,) = [line for line in run(app, ["doctor"]).output.splitlines() if line.startswith("Flink ")]
    assert line.split()[1] == verdict and version in line
    assert ("2.2 or 2.3 is needed" in line) == (verdict == "error")


def test_the_jar_is_of_the_packages_version():
    with zipfile.ZipFile(run(app, ["jar"]).output.strip()) as jar:
        assert jar.read("org/flinkgpu/version.txt").decode() == gpu.__version__
    assert run(app, ["version"]).output.strip() == gpu.__version__


def test_every_public_name_loads():
    assert all(getattr(gpu, name) is not None for name in gpu.__all__)


@pytest.mark.parametrize(
    "command",
    [
        "demo",
        "cluster start",
        "embed train",
        "embed preprocess",
        *(f"recommend {verb}" for verb in ("train", "eval", "predict")),
    ],
)
def test_every_command_that_starts_flink_takes_its_options(command):
    assert "KEY=VALUE" in run(app, [*command.split(), "--help"]).output


def test_an_option_reaches_flink(tmp_path):
    (tmp_path / "edges.tsv").write_text("a\tb\n")
    result = run(
        app, ["embed", "train", str(tmp_path / "edges.tsv"), "--output", "m", "-D", "gpu.devise=cpu"]
    )
    assert "Unknown option 'gpu.devise'" in str(result.exception)
