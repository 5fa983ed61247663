"""A recommender that learns from a stream, and jobs that follow its versions."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest
from pyflink.table import TableDescriptor
from sklearn.metrics import log_loss, roc_auc_score

import flink_gpu as gpu
from flink_gpu.compute import bundles
from flink_gpu.compute.recommend.network_files import Recommender
from flink_gpu.recommend import Bucketed, Categorical, Dense, History
from tests.recommend.gangs import FEATURES, clicks, scores, train
from tests.support.event_folders import EventFolder, streaming, until

COLUMNS = "age DOUBLE, `user` STRING, item BIGINT, tags ARRAY<STRING>, shares ARRAY<DOUBLE>, clicked BOOLEAN"
OWN = {name: FEATURES[name] for name in ("dense", "categorical", "crosses")}
SMALL = {
    "dim": 4,
    "hidden": [16],
    "batch_size": 24,
    "memory_budget": "1mb",
    "learning_rate": 0.01,
    "shard_rows": 16,
}
TEST = clicks(300, seed=9)


@pytest.fixture
def events(tmp_path):
    return EventFolder(tmp_path / "events", COLUMNS)


def published(folder):
    return Recommender(bundles.Bundle.read(folder)).check()


def learned(folder, count, job):
    until(lambda: gpu.recommend.load(folder).figures["events"] >= count, job)
    assert gpu.recommend.load(folder).figures["events"] == count
    return published(folder)


def test_a_stream_is_learned_through_a_killed_worker_and_on_another_number_of_them(events, tmp_path):
    output, options = tmp_path / "model", OWN | SMALL
    with gpu.recommend.train_stream(
        events.table(streaming()), "clicked", output=output, workers=2, **options
    ) as job:
        events.add(clicks(1500))
        learned(output, 1500, job)
        events.add(clicks(1500, seed=1))
        holders = [each for each in psutil.Process().children(recursive=True) if "gloo" in thread_names(each)]
        os.kill(max(holders, key=psutil.Process.create_time).pid, signal.SIGKILL)
        before = scores(learned(output, 3000, job), TEST)
        job.stop()
    assert roc_auc_score(TEST["clicked"], before) > 0.9 and job.figures["running_auc"] > 0.6
    with pytest.raises(gpu.UsageError, match="an untrained one would replace"):
        gpu.recommend.train_stream(events.table(streaming()), "clicked", output=output, **options)
    with pytest.raises(gpu.UsageError, match="dim was 4 and is now 8"):
        gpu.recommend.train_stream(
            events.table(streaming()), "clicked", output=output, resume=True, **options | {"dim": 8}
        )
    table = events.table(streaming())
    with gpu.recommend.train_stream(
        table, "clicked", output=output, resume=True, workers=3, **options
    ) as job:
        np.testing.assert_array_equal(scores(published(output), TEST), before)
        events.add(clicks(7, seed=2))
        assert (scores(learned(output, 3007, job), TEST) != before).any()


def thread_names(process):
    return " ".join(path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/comm"))


def test_each_batch_is_scored_before_it_is_learned(events, tmp_path):
    """A warm start scores as its model did, so the running figures of a first batch are that model's."""
    old, rows = train(clicks(300), epochs=3, request={"output": tmp_path / "old"}), clicks(200, seed=3)
    options = {
        "warm_start": tmp_path / "old",
        "output": tmp_path / "model",
        "memory_budget": "1mb",
        "batch_size": 200,
    }
    t_env = streaming(**{"execution.checkpointing.interval": "1 h"})
    with gpu.recommend.train_stream(events.table(t_env), "clicked", **options) as job:
        np.testing.assert_allclose(scores(published(tmp_path / "model"), TEST), scores(old, TEST), atol=1e-6)
        events.add(rows)
        until(lambda: job.savepoint() and gpu.recommend.load(tmp_path / "model").figures["events"], job)
    figures = gpu.recommend.load(tmp_path / "model").figures
    assert figures["running_auc"] == pytest.approx(
        roc_auc_score(rows["clicked"], scores(old, rows)), abs=5e-3
    )
    assert figures["running_log_loss"] == pytest.approx(
        log_loss(rows["clicked"], scores(old, rows)), abs=1e-3
    )


def test_a_stream_that_ends_with_numbers_histories_and_a_later_warm_start(device, tmp_path):
    random, t_env = np.random.default_rng(0), streaming()
    items, when = random.integers(10, size=6000), 1.7e9 + random.normal(0, 100, (6000, 2))
    columns = {
        "item": items,
        "recent": [[item, 3] for item in items],
        "when": list(when),
        "liked": np.where(items < 5, "y", "n"),
    }
    rows = pa.table(columns | {"seconds": 900 + 100 * items + when[:, 0] - 1.7e9})
    options = SMALL | {"positive": "y", "regression": ["seconds"], "device": device}
    features = {
        "dense": [Dense("when", width=2)],
        "categorical": ["item", History("recent", "item", length=2)],
    }
    table, labels = gpu.from_arrow(t_env, rows), ["liked", "seconds"]
    gpu.recommend.train_stream(table, labels, output=tmp_path / "first", **features, **options).wait(120)
    model = gpu.recommend.load(tmp_path / "first")
    found = model.evaluate(table)
    assert found["liked"].accuracy == 1 and found["seconds"].rmse < 50 < model.figures["running_rmse_seconds"]
    assert model.figures["events"] == 6000
    none = table.filter(table.item < 0)
    gpu.recommend.train_stream(
        none, labels, output=tmp_path / "next", warm_start=tmp_path / "first", memory_budget="50kb"
    ).wait(120)
    np.testing.assert_allclose(
        *(scores(published(tmp_path / name), rows[:50]) for name in ("first", "next")), rtol=1e-5
    )


def test_idle_ids_expire(events, tmp_path):
    options = SMALL | {
        "output": tmp_path / "model",
        "categorical": [Categorical("user", min_count=3)],
        "expire_after": "1 s",
    }
    with gpu.recommend.train_stream(events.table(streaming()), "clicked", **options) as job:
        events.add(pa.table({"user": ["a"] * 3 + ["b"] * 2, "clicked": [True] * 5}))
        until(lambda: job.figures.get("ids") == 1, job)
        until(lambda: job.figures["ids"] == 0, job)
    first, second = scores(published(tmp_path / "model"), pa.table({"user": ["a", "never seen"]}))
    assert first == second


def collected(table, folder):
    """Start a job that writes the table as JSON, and return it with a function that reads its rows."""
    sink = TableDescriptor.for_connector("filesystem").option("path", str(folder)).format("json")
    sink = (
        sink.option("sink.rolling-policy.rollover-interval", "1 ms")
        .option("sink.rolling-policy.check-interval", "20 ms")
        .build()
    )
    job = table.execute_insert(sink).get_job_client()
    return job, lambda: [
        json.loads(line) for path in folder.glob("part-*") for line in path.read_text().splitlines()
    ]


@pytest.mark.parametrize("language", ["python", "sql"])
def test_a_running_job_follows_the_versions_and_loses_no_row(events, language, tmp_path):
    output, requests, t_env = (
        tmp_path / "model",
        EventFolder(tmp_path / "requests", f"{COLUMNS}, n INT"),
        streaming(),
    )
    with gpu.recommend.train_stream(
        events.table(streaming()), "clicked", output=output, **OWN, **SMALL
    ) as job:
        table = requests.table(t_env, "requests")
        scored = gpu.recommend.load(output).predict(table, refresh="0 s", version_column="version")
        if language == "sql":
            t_env.execute_sql(
                f"CREATE MODEL clicker INPUT ({COLUMNS.rpartition(',')[0]}) OUTPUT (version BIGINT, score "
                f"FLOAT) WITH ('provider' = 'gpu', 'trained' = '{output}', 'refresh' = '0 s', "
                "'version-column' = 'version')"
            )
            scored = t_env.sql_query(
                "SELECT * FROM ML_PREDICT(TABLE requests, MODEL clicker, DESCRIPTOR(age, `user`, item, "
                "tags, shares))"
            )
        serving, rows = collected(scored.select(scored.n, scored.score, scored.version), tmp_path / "scored")
        try:
            for turn in range(6):
                if turn < 5:
                    events.add(clicks(40, seed=turn))
                    learned(output, 40 * (turn + 1), job)
                else:
                    job.cancel()
                    train(clicks(50), request={"output": output})
                requests.add(TEST[:20].append_column("n", pa.array(range(20 * turn, 20 * turn + 20))))
                until(lambda: len(rows()) >= 20 * (turn + 1))  # noqa: B023
                latest = sorted(rows(), key=lambda row: row["n"])[20 * turn :]
                assert [row["version"] for row in latest] == [gpu.recommend.load(output).version] * 20
                np.testing.assert_allclose(
                    [row["score"] for row in latest], scores(published(output), TEST[:20]), atol=1e-6
                )
        finally:
            serving.cancel().result()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"categorical": ["user"], "epochs": 2}, "does not apply to a stream"),
        ({"dense": ["shares"]}, "width="),
        ({"dense": [Bucketed("age", 5)]}, "cut by size"),
        ({"categorical": [Categorical("user", max_size=5)]}, "takes no max_size"),
        ({"categorical": ["user"], "memory_budget": "1kb"}, "must be at least"),
    ],
)
def test_what_a_stream_cannot_do_is_refused_before_any_job(events, options, message, tmp_path):
    with pytest.raises(gpu.UsageError, match=message):
        gpu.recommend.train_stream(events.table(streaming()), "clicked", output=tmp_path / "model", **options)


def test_a_bad_label_ends_the_job_with_its_cause(events, tmp_path):
    with gpu.recommend.train_stream(
        events.table(streaming()), "clicked", output=tmp_path / "m", **OWN, **SMALL
    ) as job:
        events.add(pa.table({"user": ["a"]}))
        with pytest.raises(gpu.DataError, match="NULL or NaN in some rows"):
            job.wait(60)
