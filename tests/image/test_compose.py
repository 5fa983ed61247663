"""The compose file's session cluster, and the clients that docs/docker.md shows."""

import json

import pytest

from tests.image import compose, containers
from tests.image.images import ROOT
from tests.sql.test_cluster import NEIGHBORS, printed_rows

pytestmark = [pytest.mark.image, pytest.mark.timeout(900, func_only=True)]


class Project:
    def __init__(self, engine):
        self.engine = engine
        self.services = compose.services("docker-compose.yml")
        (needed,) = self.services["demo"]["depends_on"]
        started = engine.up(self.services, needed)
        (self.job_manager,), self.task_managers = started["jobmanager"], started["taskmanager"]

    def run(self, *command, **keywords):
        """As `docker compose run demo`."""
        return self.engine.start(self.services["demo"], "demo", command, **keywords).wait()


@pytest.fixture(scope="module")
def project(image, tmp_path_factory):
    names = ("jobmanager", "taskmanager1", "taskmanager2", "demo")
    with containers.engine(image, tmp_path_factory.mktemp("compose"), *names) as engine:
        yield Project(engine)


def test_the_demo_runs_on_the_cluster(project):
    output = project.run()
    assert "5. Score each neighbour in its entity's place, with a SQL UDF" in output and "Done in" in output
    overview = project.job_manager.ask("/overview")
    assert (overview["taskmanagers"], overview["slots-total"], overview["jobs-failed"]) == (2, 4, 0)
    assert overview["jobs-finished"] > 0


def test_a_gang_spans_the_containers(project):
    program = project.engine.folder("gang", ROOT / "tests/image/programs/ranks.py") / "ranks.py"
    output = project.run("python", "job.py", volumes=[f"{program}:/work/job.py"])
    ranks = [[f"taskmanager{number}", 9999, 1 << 30, 128] for number in (1, 1, 2, 2)]
    assert sorted(json.loads(output.splitlines()[-1])) == ranks


def test_the_sql_client(project):
    examples = project.engine.folder("sql", ROOT / "examples/vector_search.sql")
    project.engine.folder("sql/java", ROOT / "examples/java/features.py")
    command = ("flink-gpu", "sql", "--cluster", "jobmanager:8081", "-f", "examples/vector_search.sql")
    output = project.run(*command, volumes=[f"{examples}:/work/examples"])
    assert printed_rows(output) == [*NEIGHBORS, ["0.0", "180.0"]], output


def test_flinks_command_finds_the_cluster_without_the_entry_point(project):
    listed = project.task_managers[0].execute("flink", "list")
    assert listed.returncode == 0 and "No running jobs" in listed.stdout, listed


def test_the_web_interface_is_served(project):
    page = "import urllib.request as r; print(r.urlopen('http://jobmanager:8081/').read().decode())"
    assert "Apache Flink Web Dashboard" in project.run("python", "-c", page)
