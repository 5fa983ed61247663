"""`make test-card`'s runner, and the part of the manual that is made from its reports."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass

import pytest

from benchmarks.card import page, steps
from benchmarks.card.checks import CHECKS
from benchmarks.figures import PAGE, ROOT
from tests.support.sessions import eventually, is_running


@dataclass
class Program(steps.Step):
    code: str

    def arguments(self, folder):
        return ["-c", self.code]

    def judge(self, folder, output):
        return steps.Result(self.name, "passed", output)


def test_the_manual_says_what_the_reports_say():
    assert page.section() in PAGE.read_text(), "run `make docs`"


def test_a_cards_report_becomes_a_table_and_a_pretend_one_does_not(tmp_path):
    results = [
        {"name": "Streams", "outcome": "failed", "detail": "exit code 1", "figures": []},
        {"name": "kNN", "outcome": "measured", "detail": "", "figures": [["One query", "9 ms", "", "", ""]]},
    ]
    report = {"commit": "abc1234", "date": "2027-01-02", "versions": {"torch": "2.11"}, "steps": results}
    (tmp_path / "pretend.json").write_text(json.dumps(report | {"card": "pretend GPU"}))
    assert "No path has run on a GPU" in page.section(tmp_path)
    (tmp_path / "card.json").write_text(json.dumps(report | {"card": "Some card"}))
    expected = ["### Some card", "abc1234", "torch 2.11", "| Streams | failed: exit code 1 |", "| 9 ms |"]
    assert [part for part in expected if part not in page.section(tmp_path)] == []


def test_a_step_that_crashes_or_hangs_is_reported_and_leaves_no_process():
    crashed = Program("crash", "print('last words'); import os; os.abort()").run(time.monotonic() + 60)
    assert (crashed.outcome, crashed.log) == ("failed", "last words")
    hanging = "import subprocess; child = subprocess.Popen(['sleep', '60']); print(child.pid); child.wait()"
    hung = Program("hang", hanging).run(time.monotonic() + 3)
    assert hung.outcome == "out of time" and eventually(lambda: not is_running(int(hung.log)))


def test_every_check_names_gpu_tests_that_need_no_flink():
    named = [test for tests in CHECKS.values() for test in tests]
    without_flink = "import sys, pytest; sys.modules.update(pyflink=None, py4j=None); sys.exit(pytest.main())"
    command = [sys.executable, "-c", without_flink, "--collect-only", "-q", "-m", steps.SELECTION, *named]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert listed.returncode == 0, listed.stdout
    assert [test for test in named if test not in listed.stdout] == []


@pytest.mark.gpu
@pytest.mark.timeout(400)
def test_the_command_checks_measures_and_writes_one_report(tmp_path):
    chosen = ["page-locked", "resident", "Streamed", "One kNN", "round of"]
    command = [sys.executable, "-m", "benchmarks.card", "--quick", "--commit", "abc", *chosen]
    subprocess.run([*command, "--report", tmp_path / "report.json"], cwd=ROOT, check=True)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["commit"], "torch" in report["versions"]) == ("abc", True)
    assert [step["outcome"] for step in report["steps"]] == ["passed", *["measured"] * 4]
