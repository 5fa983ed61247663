"""What Flink's official image does too: application mode, plugins, the history server and plain commands."""

import re
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml

from tests.image import compose
from tests.image.manifests import blocks
from tests.sql.test_cluster import NEIGHBORS, printed_rows
from tests.support.s3 import s3_server

pytestmark = [pytest.mark.image, pytest.mark.timeout(900, func_only=True)]

APPLICATION, S3 = blocks("docker.md")
PYTHON = "standalone-job --job-classname org.apache.flink.client.python.PythonDriver"


@pytest.fixture
def engine(make_engine):
    return make_engine("jobmanager", "taskmanager1", "s3")


@pytest.fixture
def application(engine, usrlib_files, tmp_path):
    """Returns the services of the manual's application.yml, with further override files."""
    usrlib = engine.folder("usrlib", *usrlib_files)

    def resolve(*overrides, **variables):
        texts = [APPLICATION.replace("./usrlib", str(usrlib)), *overrides]
        files = [tmp_path / f"override-{number}.yml" for number in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            file.write_text(text)
        return compose.services("docker-compose.yml", *files, TASK_MANAGERS="1", **variables)

    return resolve


def job_manager(**keys):
    return yaml.safe_dump({"services": {"jobmanager": keys}})


def up(engine, services):
    started = engine.up(services, "taskmanager")
    return *started["jobmanager"], *started["taskmanager"]


def test_a_jar_in_usrlib(engine, application):
    manager, _ = up(engine, application())
    assert printed_rows(manager.wait()) == NEIGHBORS


def test_a_python_program_and_its_history(engine, application):
    archive = "/var/lib/flink-gpu/tables/archive"
    options = f"jobmanager.archive.fs.dir: {archive}\nhistoryserver.archive.fs.dir: {archive}"
    command = f"{PYTHON} -py /opt/flink/usrlib/squares.py"
    services = application(job_manager(command=command, environment={"FLINK_PROPERTIES_EXTRA": options}))
    manager, _ = up(engine, services)
    assert "Sums: 338350 and 338350" in manager.wait()

    history = engine.start(services["jobmanager"], "jobmanager", ["history-server"])
    jobs = history.until(lambda: history.ask("/jobs/overview", 8082).get("jobs"))
    assert {job["state"] for job in jobs} == {"FINISHED"}


@pytest.mark.parametrize("plugin", ["presto", "hadoop", "native"])
def test_a_job_checkpoints_to_s3_and_starts_from_there(engine, application, plugin):
    with s3_server(engine.hosts["s3"]) as (uri, keys):
        (endpoint,) = parse_qs(urlsplit(uri).query)["endpoint_override"]
        s3 = yaml.safe_load(S3.replace("minio:9000", endpoint).replace("presto", plugin))
        variables = s3["x-s3"]["environment"]
        variables["AWS_EC2_METADATA_DISABLED"] = "true"
        # So that the TaskManager writes files too, and they outlive the job.
        variables["FLINK_PROPERTIES_EXTRA"] += (
            "execution.checkpointing.data-inline-threshold: 0\n"
            "execution.checkpointing.externalized-checkpoint-retention: RETAIN_ON_CANCELLATION\n"
        )
        services = application(
            yaml.safe_dump(s3),
            job_manager(command=f"{PYTHON} -py /opt/flink/usrlib/endless.py"),
            AWS_ACCESS_KEY_ID="key",
            AWS_SECRET_ACCESS_KEY="secret",
        )
        first, worker = up(engine, services)
        job, _ = first.until(lambda: checkpoints(first))
        worker.execute("flink", "cancel", job).check_returncode()
        first.wait()
        (metadata,) = (key for key in keys() if key.endswith("/_metadata"))
        folder = metadata.removesuffix("_metadata")
        assert folder.startswith(f"checkpoints/{job}/chk-")
        assert any(re.fullmatch(f"{folder}[-0-9a-f]{{36}}", key) for key in keys())

        role, *arguments = services["jobmanager"]["command"]
        command = [role, "--fromSavepoint", f"s3://bucket/{folder}", *arguments]
        second = engine.start(services["jobmanager"], "jobmanager", command)
        _, latest = second.until(lambda: checkpoints(second))
        assert latest["restored"]["external_path"].rstrip("/") == f"s3://bucket/{folder}".rstrip("/")
        assert latest["completed"]["id"] > latest["restored"]["id"]


def checkpoints(manager):
    """Its job's id and latest checkpoints, once it has completed one."""
    for job in manager.ask("/jobs").get("jobs", ()):
        found = manager.ask(f"/jobs/{job['id']}/checkpoints")
        if found and found["counts"]["completed"]:
            return job["id"], found["latest"]
    return None


def test_a_lone_container_runs_the_demo_and_a_local_cluster(engine):
    script = "flink-gpu doctor && flink-gpu demo && flink-gpu cluster start --task-managers 1"
    output = engine.create("taskmanager1").start(["bash", "-c", f"{script} && flink-gpu cluster stop"]).wait()
    assert "Done in" in output


def test_a_container_may_skip_the_entry_point_or_run_as_another_user(make_engine):
    engine = make_engine("jobmanager", "worker")
    manager = engine.create("jobmanager").start(["start-foreground"], entrypoint=["jobmanager.sh"])
    slots = {"TASK_MANAGER_NUMBER_OF_TASK_SLOTS": "3"}
    worker = engine.create("worker", user="12345:0", environment=slots).start(["taskmanager"])
    assert worker.until(lambda: manager.ask("/overview").get("slots-total")) == 3
    assert "Permission denied" not in worker.log
