"""Each example runs from its command line. tests/sql/test_cluster.py submits those in SQL and Java."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.manual import givens

pytestmark = [pytest.mark.manual, pytest.mark.flink, pytest.mark.timeout(600)]

EXAMPLES = Path(__file__).parents[2] / "examples"
# Each script's arguments, where {data} is the folder of public data sets, and a line that it must print.
RUNS = {
    "adult_income.py": ("{data}/adult", r"AUC.* 0\.9"),
    "generate_and_train/train.py": ("--objects 1000", r"Mean error after [\d,]+ steps: 0\.0"),
    "graph_analytics.py": ("{data}/umls/train.tsv", r"'nodes': 135"),
    "graph_embeddings.py": ("{data}/umls/train.tsv", r"The least plausible test edges:\n +-?\d"),
    "linear_algebra.py": ("", r"Cluster 4 has 2,000 rows"),
    "live_search.py": ("", r"garage: Change the oil.*\nbakery: Bake .* 40 minutes.\nbakery: Bake .* 45 min"),
    "mnist_cnn.py": ("{data}/mnist5k/mnist_5k.csv.gz --epochs 2", r"Held-out accuracy: 9[5-9]"),
    "movie_likes.py": ("{data}/ml-latest-small", r"AUC.* 0\.[78]"),
    "movie_recommendations.py": ("{data}/ml-latest-small", r"Held-out RMSE: 0\.8"),
    "node_classification.py": ("{data}/cora", r"(?i)accuracy.*(0\.)?(79|8\d)"),
    "sentence_embeddings.py": ("", r"\A0\.\d+  (Knead|Bake)"),
}


def test_every_example_has_a_run():
    scripts = {str(script.relative_to(EXAMPLES)) for script in EXAMPLES.rglob("*.py")}
    assert scripts - {"java/features.py"} == RUNS.keys()


@pytest.mark.parametrize("script", RUNS)
def test_an_example(script, request, monkeypatch, capsys):
    arguments, expected = RUNS[script]
    if "{data}" in arguments:
        arguments = arguments.format(data=request.getfixturevalue("data"))
    if script in ("sentence_embeddings.py", "live_search.py"):
        arguments = f"--model {givens.downloaded_encoder()}"
    request.getfixturevalue("as_a_user")
    monkeypatch.setattr(sys, "argv", [script, *arguments.split()])
    capsys.readouterr()
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    output = capsys.readouterr().out
    assert re.search(expected, output), output


def test_the_live_search_in_sql(make_env, tmp_path):
    t_env, results = make_env(streaming=True, config={"table.dml-sync": True}), []  # as in flink-gpu sql -f
    (folder := tmp_path / "documents").mkdir()
    script = re.sub(r"(?m)^--.*", "", (EXAMPLES / "live_search.sql").read_text())
    script = script.replace("/tmp/live-search", str(folder)).replace(
        givens.ENCODER, givens.downloaded_encoder()
    )
    # The first two prepare the SQL client.
    for statement in script.split(";")[2:-1]:
        if setting := re.fullmatch(r"\s*SET '(.*)' = '(.*)'", statement):
            t_env.get_config().set(*setting.groups())
        else:
            results.append(t_env.execute_sql(statement))
    try:
        with results[-1].collect() as answers:
            for number, text in enumerate(["Bake for 40 minutes.", "Bake for 45 minutes."]):
                (tmp_path / "next").write_text(json.dumps({"id": 1, "tenant": "bakery", "text": text}))
                (tmp_path / "next").rename(folder / str(number))
                assert next(row for row in answers if row[1] == text)[0] == "bakery"
    finally:
        results[3].get_job_client().cancel().result()
