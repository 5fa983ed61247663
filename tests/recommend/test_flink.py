import itertools
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss, roc_auc_score
from typer.testing import CliRunner

import flink_gpu as gpu
from flink_gpu.cli import main
from flink_gpu.runtime import blobs
from tests.recommend.gangs import FEATURES, clicks, scores, train

pytestmark = pytest.mark.flink

SETTINGS = {"dim": 4, "hidden": [16], "batch_size": 24, "epochs": 2, "learning_rate": 0.02, "shard_rows": 10}
ROWS = clicks(240)
ODD = {"age": None, "user": None, "item": 5, "tags": None, "shares": None, "clicked": True}
TEST = pa.concat_tables([clicks(40, 1), pa.Table.from_pylist([ODD], ROWS.schema)])
TEST = TEST.append_column("id", pa.array(range(len(TEST))))


@pytest.fixture(scope="module")
def folder(t_env, tmp_path_factory, device):
    """A model that two workers trained from Parquet files, read in place."""
    folder = tmp_path_factory.mktemp("recommender")
    pq.write_table(ROWS, folder / "rows.parquet", row_group_size=100)
    tables = {"table": gpu.read_parquet(t_env, folder / "rows.parquet"), "output": folder}
    gpu.recommend.train(
        **tables, label="clicked", device=device, gpu_precision="fp32", **FEATURES, **SETTINGS
    )
    return folder


@pytest.fixture(scope="module")
def expected():
    return scores(train(ROWS, **SETTINGS), TEST)


def scores_of(table):
    return gpu.to_arrow(table).sort_by("id")["score"].to_numpy()


def test_predict_evaluate_and_sql_agree_with_one_process(
    t_env, predicting_env, folder, expected, device, monkeypatch
):
    model, table = gpu.recommend.load(folder), gpu.from_arrow(t_env, TEST)
    monkeypatch.setattr(blobs, "LARGE_BYTES", 0)
    assert_allclose(scores_of(model.predict(table, device=device)), expected, atol=1e-4)
    found = model.evaluate(table, device=device)
    assert found.auc == pytest.approx(roc_auc_score(TEST["clicked"], expected), abs=0.005)
    assert found.log_loss == pytest.approx(log_loss(TEST["clicked"], expected), abs=1e-4)

    predicting_env.create_temporary_view(f"clicks_{device}", gpu.from_arrow(predicting_env, TEST))
    predicting_env.execute_sql(
        f"""CREATE TEMPORARY MODEL clicker_{device} INPUT (
              `user` STRING, age DOUBLE, item BIGINT, tags ARRAY<STRING>, shares ARRAY<DOUBLE>
            ) OUTPUT (score DOUBLE)
            WITH ('provider' = 'gpu', 'trained' = '{folder}', 'device' = '{device}')"""
    )
    call = f"TABLE clicks_{device}, MODEL clicker_{device}, DESCRIPTOR(`user`, age, item, tags, shares)"
    assert_allclose(
        scores_of(predicting_env.sql_query(f"SELECT id, score FROM ML_PREDICT({call})")), expected, atol=1e-4
    )
    users = gpu.to_arrow(model.vectors(t_env, "user"))
    assert sorted(users["id"].to_pylist()) == [f"u{n}" for n in range(8)] and len(users["vector"][0]) == 4


def test_predict_scores_an_unbounded_table(make_env, folder, expected, device):
    t_env = make_env(1, streaming=True)
    t_env.execute_sql("CREATE TABLE ticks (id INT) WITH ('connector' = 'datagen', 'rows-per-second' = '20')")
    nulls = {"age": "INT", "`user`": "STRING", "tags": "ARRAY<STRING>", "shares": "ARRAY<FLOAT>"}
    columns = ", ".join(f"CAST(NULL AS {type_}) AS {name}" for name, type_ in nulls.items())
    scored = gpu.recommend.load(folder).predict(t_env.sql_query(f"SELECT {columns}, 5 AS item FROM ticks"))
    with scored.execute().collect() as rows:
        assert_allclose([row[-1] for row in itertools.islice(rows, 3)], expected[-1], atol=1e-4)


def test_the_layer_works_inside_train_and_resumes_on_fewer_workers(t_env, tmp_path, device):
    table = gpu.from_arrow(t_env, clicks(245))
    features = gpu.recommend.fit_features(table, label="clicked", **FEATURES)

    def loop(ctx, epochs):
        tables = features.tables(4)
        layer = gpu.recommend.EmbeddingLayer(tables, ctx.group, ctx.device, optimizer="sgd", shard_rows=10)
        head = ctx.data_parallel(torch.nn.Linear(4 * len(tables), 1))
        optimizer = torch.optim.SGD(head.parameters(), 0.1)
        ctx.resume(layer=layer, head=head)
        for _ in ctx.epochs(epochs):
            # The last step has an odd number of rows.
            for batch in ctx.batches(238 // ctx.world_size, transform=features):
                optimizer.zero_grad()
                (head(layer(batch).concat())[:, 0] - batch["label"]).square().mean().backward()
                optimizer.step()
                layer.step()
            ctx.checkpoint(layer=layer, head=head)
        return {name: layer.vectors(name) for name in tables}

    gpu.train(table, lambda ctx: loop(ctx, 1), workers=2, output=tmp_path, device=device)
    [resumed] = gpu.train(table, lambda ctx: loop(ctx, 2), workers=1, output=tmp_path, device=device)
    [alone] = gpu.train(table, lambda ctx: loop(ctx, 2), workers=1, device=device)
    torch.testing.assert_close(resumed, alone)
    assert not torch.equal(alone["user"], gpu.recommend.EmbeddingLayer(features.tables(4)).vectors("user"))


def test_a_users_module_trains_on_a_query_and_predicts(t_env, tmp_path, device):
    class Dot(torch.nn.Module):
        def forward(self, dense, embedded):
            return (embedded["user"] * embedded["item"]).sum(1)

    table, records = gpu.from_arrow(t_env, ROWS), []
    options = {"categorical": ["user", "item"], "sparse_learning_rate": 0.3, "epochs": 3, "device": device}
    gpu.recommend.train(
        table.where(table.user != "u0"),
        "clicked",
        model=Dot(),
        output=tmp_path,
        on_log=records.append,
        **options,
    )
    assert max(record.values.get("epoch", 0) for record in records) == 3
    with pytest.raises(gpu.UsageError, match="module=YourModule"):
        gpu.recommend.load(tmp_path).predict(table)
    scored = gpu.to_arrow(gpu.recommend.load(tmp_path, module=Dot()).predict(table, device=device))
    assert roc_auc_score(scored["clicked"], scored["score"]) > 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"categorical": ["clicked"]}, "also a feature"),
        ({"patience": 1, "holdout": 0}, "Pass validation too"),
        ({"resume": True}, "Pass output too"),
        ({"device_budget": "lots"}, "or '4 gb'"),
        ({"model": "dlrm", "categorical": gpu.recommend.Categorical("user", dim=3)}, "its own dim"),
        ({"output": Path("s3://bucket/model")}, "Pass the URI as a string"),
    ],
)
def test_bad_arguments_are_refused_before_any_job(t_env, options, message):
    with pytest.raises(gpu.UsageError, match=message):
        gpu.recommend.train(gpu.from_arrow(t_env, ROWS), "clicked", dense=["age"], **options)


def test_the_commands_train_evaluate_and_predict(t_env, tmp_path, monkeypatch):
    def run(*arguments):
        result = CliRunner().invoke(main.app, ["recommend", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    monkeypatch.setattr(gpu, "environment", lambda *_, **__: t_env, raising=False)
    monkeypatch.chdir(tmp_path)
    # The test file's codes all look like numbers, and must still be read as the strings that they were.
    rows = [(code, f"{kind}|any", ["no", "yes"][kind == "b"]) for code in ("01", "02", "x") for kind in "ab"]
    for name, own in (("train.csv", rows * 8), ("test.csv", rows[:4])):
        (tmp_path / name).write_text("code,kinds,bought\n" + "".join(f"{','.join(row)}\n" for row in own))
    flags = "--label bought --positive yes --categorical code,kinds --separator kinds=| --cross code,kinds"
    flags += (
        " --hash-buckets code=16 --model dcn_v2 --hidden 8,4 --epochs 4 --validation test.csv --output model"
    )
    assert "AUC 1.0000" in run("train", "train.csv", *flags.split())
    assert gpu.recommend.load("model").config.hidden == (8, 4)
    figures = json.loads(run("eval", "model", "test.csv", "--json"))
    run("predict", "model", "test.csv", "--output", "scored")
    scored = pq.read_table("scored")
    assert scored["code"].to_pylist() == ["01", "01", "02", "02"]
    assert figures["log_loss"] == pytest.approx(log_loss(np.array([0, 1, 0, 1]), scored["score"]), rel=1e-5)

    (tmp_path / "days.csv").write_text("code,seen,price,worth\n" + "01,02|x,5,1\n02,,9,2\nx,01,7,1\n" * 9)
    flags = "--label price --regression price --weight worth --epochs 2 --output prices"
    run(
        "train",
        "days.csv",
        *f"{flags} --categorical code --history seen=code --separator seen=| --dim 2".split(),
    )
    run("train", "days.csv", *f"{flags} --warm-start prices".split())
    figures = json.loads(run("eval", "prices", "days.csv", "--json", "--by", "worth", "-k", 3))
    assert figures["rmse"] < 2 and figures["groups"] == 2 and gpu.recommend.load("prices").config.dim == 2
    with pytest.raises(gpu.UsageError, match="--separator takes COLUMN=VALUE"):
        run("train", "train.csv", *flags.split(), "--separator", "other=;")
