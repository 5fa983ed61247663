import csv
import json
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import flink_gpu as gpu
from flink_gpu.cli import demo, main
from flink_gpu.cli.stdlib_graph import standard_library_edges
from tests.embeddings.reference import families


def run(*arguments):
    result = CliRunner().invoke(main.app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    rows = [row for part in families() for row in part.to_pylist()]
    (folder / "edges.tsv").write_text("".join(f"{r['head']}\t{r['tail']}\t{r['relation']}\n" for r in rows))
    (folder / "pairs.txt").write_text("".join(f"{r['head']} {r['tail']}\n" for r in rows))
    (folder / "run.toml").write_text(
        '[train]\nedges = "edges.tsv"\ncolumns = ["head", "tail", "relation"]\noutput = "model"\n'
        'split = [0.8, 0.1, 0.1]\nmodel = "distmult"\ndim = 64\nlearning-rate = 0.2\n'
        "epochs = 8\nfused = false\n"
        '[eval]\nfolder = "model"\ntest = "model/split/test.csv"\njson = true\n'
        'known = ["model/split/train.csv", "model/split/valid.csv"]\n'
    )
    return folder


@pytest.fixture(scope="module")
def trained(home):
    return run("embed", "train", "--config", home / "run.toml", "--dim", 16).output


@pytest.mark.flink
def test_train_takes_a_file_of_options_that_flags_override(home, trained):
    config = gpu.embeddings.load(home / "model").config
    assert (config.model, config.dim, config.learning_rate, config.fused) == ("distmult", 16, 0.2, False)
    assert "epoch 8/8" in trained and "validation MRR" in trained
    assert "hits_at_10" in (home / "model" / "report.html").read_text()


@pytest.mark.flink
def test_eval_repeats_the_figure_from_the_stored_split(home, trained):
    metrics = json.loads(run("embed", "eval", "--config", home / "run.toml").stdout)
    assert metrics["edges"] == 24 and f"\nMRR {metrics['mrr']:.3f}" in trained


@pytest.mark.flink
def test_top_k_answers_a_file_of_queries_and_eval_takes_any_k(home, trained):
    (home / "queries.csv").write_text("n,head,relation\n1,f1m1,kin\n2,007,kin\n")
    rows = list(
        csv.DictReader(
            run("embed", "top-k", home / "model", home / "queries.csv", "-k", 2).stdout.splitlines()
        )
    )
    best = [answer.id for answer in gpu.embeddings.load(home / "model").predict("f1m1", "kin", k=2)]
    assert [(row["head"], row["tail"]) for row in rows] == [("f1m1", best[0]), ("f1m1", best[1]), ("007", "")]
    (home / "words.csv").write_text("head,relation\nnobody,kin\n")
    assert len(run("embed", "top-k", home / "model", home / "words.csv").stdout.splitlines()) == 2
    assert (
        json.loads(run("embed", "eval", "--config", home / "run.toml", "--hits", 43).stdout)["hits_at_43"]
        == 1
    )


@pytest.mark.flink
def test_train_takes_separate_files_and_resumes(home, trained):
    files = home / "model" / "split"
    flags = [
        "--validation",
        files / "valid.csv",
        "--output",
        home / "model",
        "--model",
        "distmult",
        "--dim",
        16,
    ]
    flags += ["--test", files / "test.csv"]
    shown = run(
        "embed", "train", files / "train.csv", *flags, "--learning-rate", 0.2, "--epochs", 9, "--resume"
    )
    assert re.findall(r"epoch (\d)/9", shown.output) == ["9"]


@pytest.mark.flink
def test_predict_and_export(home, trained):
    question = ["embed", "predict", home / "model", "--head", "f1m1", "--relation", "kin", "-k", 3]
    expected = gpu.embeddings.load(home / "model").predict("f1m1", "kin", k=3)
    assert json.loads(run(*question, "--json").stdout) == [answer._asdict() for answer in expected]
    assert run(*question).stdout.split()[::2] == [answer.id for answer in expected]
    written = run("embed", "export", home / "model", "--output", home / "tsv", "--format", "tsv").stdout
    assert len((home / "tsv" / "entities.tsv").read_text().splitlines()) == 42 and "export.json" in written


@pytest.mark.flink
def test_a_preprocessed_graph_trains_from_disk_and_is_evaluated(home, trained):
    files, graph, model = home / "model" / "split", home / "graph", home / "swapped"
    flags = ["--test", files / "test.csv", "--output", graph, "--partitions", 4]
    assert "42 entities in 4 partitions" in run("embed", "preprocess", files / "train.csv", *flags).stdout
    shown = run("embed", "train", graph, "--output", model, "--dim", 8, "--epochs", 2, "--placement", "disk")
    metrics = json.loads(run("embed", "eval", model, graph, "--json").stdout)
    assert "Placement: disk" in shown.output and f"\nMRR {metrics['mrr']:.3f}" in shown.output
    with pytest.raises(gpu.UsageError, match="--split belongs to `embed preprocess`"):
        run("embed", "train", graph, "--output", model, "--split", "8,1,1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "Did you mean 'epochs'"),
        ("dim = ", "not valid TOML"),
        ("dim = 8\n[train]", "'dim' is outside the tables"),
        ("dim = 7", "even dim"),
        ('split = "most"', "three ratios"),
        ('split = [8, 1, 1]\ntest = "x"', "Leave out either"),
    ],
)
def test_bad_options_fail_before_a_job(home, tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(gpu.UsageError, match=message):
        run("embed", "train", home / "edges.tsv", "--output", tmp_path, "--config", tmp_path / "bad.toml")


def test_the_commands_load_without_torch_or_flink():
    program = "import sys, flink_gpu.cli.demo; print({'torch', 'pyflink'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_the_library_graph_resolves_names(tmp_path):
    for name, text in {
        "pkg/__init__.py": "from . import base",
        "pkg/base.py": "class Base(Exception):\n def read(self): ...\n def own(self): ...",
        "pkg/more.py": "import abc as a\nfrom .base import Base as B\ntry:\n class More(B, a.ABC):\n"
        "  def read(self): ...\nfinally: pass",
        "broken.py": "class (",
        "test/skipped.py": "import pkg",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [" ".join(edge) for edge in standard_library_edges(tmp_path)] == [
        "pkg contains pkg.base",
        "pkg contains pkg.more",
        "pkg imports pkg.base",
        "pkg.base defines pkg.base.Base",
        "pkg.base.Base has_method read()",
        "pkg.base.Base inherits Exception",
        "pkg.more defines pkg.more.More",
        "pkg.more imports abc",
        "pkg.more imports pkg.base",
        "pkg.more.More has_method read()",
        "pkg.more.More inherits abc.ABC",
        "pkg.more.More inherits pkg.base.Base",
    ]


@pytest.mark.flink
@pytest.mark.timeout(600)
def test_the_demo(device):
    shown = run("demo", "--device", device).output
    assert f"Device: {device}" in shown and float(re.search(r"\nMRR (\S+)", shown)[1]) > 0.25
    assert device == "cpu" or "Training with fused kernels in a CUDA graph on" in shown
    neighbours, scores = shown.split("\n4. ")[1].split("\n5. ")
    assert "lzma.LZMAFile" in neighbours and "asyncio.queues.Queue" in neighbours
    assert re.search(r"lzma\.LZMAFile\s+\(-?\d+\.\d\)", scores)


@pytest.mark.flink
@pytest.mark.auto
def test_the_demo_takes_a_file_and_does_without_beam(home, monkeypatch):
    monkeypatch.setattr(demo, "_has_udfs", lambda: False)
    shown = run("demo", "--edges", home / "pairs.txt").output
    assert "with map_batches" in shown and re.search(r"f\dm\d\s+\(-?\d+\.\d\)", shown.split("\n5. ")[1])
    (home / "tiny.txt").write_text("a b\nc d\n")
    with pytest.raises(gpu.DataError, match="too small or sparse"):
        run("demo", "--edges", home / "tiny.txt")
