import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss, roc_auc_score
from torch import nn

from flink_gpu.compute.recommend import networks
from flink_gpu.compute.recommend.config import MODELS, TrainingConfig
from flink_gpu.compute.recommend.learning import make_layer
from flink_gpu.compute.recommend.scoring import Scorer
from flink_gpu.compute.recommend.specs import Categorical, Dense
from flink_gpu.compute.recommend.stepping import Stepper
from flink_gpu.compute.training.context import Context
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import DataError, NumericalError, UsageError
from tests.recommend.gangs import FEATURES, clicks, fit, run_gang, scores, train

ROWS = clicks(121)
SMALL = {"hidden": [16], "learning_rate": 0.02, "sparse_learning_rate": 0.2, "gpu_precision": "fp32"}


class Product(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.LazyLinear(1)

    def forward(self, dense, embedded):
        return self.out(torch.cat([dense, embedded["user"] * embedded["item"]], dim=1))


@pytest.mark.parametrize("model", MODELS)
def test_each_model_learns_an_interaction(model, device):
    options = {"features": {"categorical": ["user", "item"]}, "gang": {"device": device}, "batch_size": 32}
    trained = train(clicks(384), model=model, epochs=5, **SMALL | {"gpu_precision": "bf16"}, **options)
    assert roc_auc_score(ROWS["clicked"], scores(trained, ROWS, device=device)) > 0.95
    assert trained.history[-1].loss < trained.history[0].loss


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "wide_deep", "l2": 0.1},
        {"model": "deepfm", "sparse_optimizer": "adam", "device_budget": 600},
        {"model": "dlrm", "shuffle": False},
        {"model": "dcn_v2", "cross_rank": 2, "sparse_optimizer": "sgd"},
    ],
)
def test_two_workers_match_one(settings, device):
    rows = ROWS[:110]
    options = SMALL | settings | {"shard_rows": 10, "gang": {"device": device}, "cuda_graph": False}
    one, two = (train(rows, workers, **options) for workers in (1, 2))
    assert_allclose(scores(two, rows), scores(one, rows), atol=1e-4)
    assert two.history[0].loss == pytest.approx(one.history[0].loss, rel=1e-4)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "features", [{"dense": "age"}, {"categorical": "tags"}, {"categorical": Categorical("user", dim=4)}]
)
def test_one_feature_of_any_kind_is_enough(model, features):
    trained = train(ROWS[:24], features=features, model=model, hidden=[4], dropout=0.1)
    assert len(set(scores(trained, ROWS).tolist())) > 1


def test_more_workers_than_rows():
    rows = ROWS.take([0, ROWS["clicked"].to_pylist().index(not ROWS["clicked"][0].as_py())])
    found, expected = (train(rows, workers, validation=rows[:1], shard_rows=1, **SMALL) for workers in (4, 1))
    assert_allclose(scores(found, ROWS), scores(expected, ROWS), atol=1e-4)


class KilledError(Exception):
    pass


def test_a_run_killed_within_an_epoch_resumes_on_1_or_3_workers(tmp_path, monkeypatch):
    rows = ROWS[:120]
    options = SMALL | {"epochs": 2, "shard_rows": 10, "validation": clicks(30, 1), "checkpoint_every": 7}
    expected, checkpoint = train(rows, request={"output": tmp_path / "whole"}, **options), Context.checkpoint

    def checkpoint_and_die(ctx, **values):
        checkpoint(ctx, **values)
        if ctx.step == 7:
            raise KilledError

    with monkeypatch.context() as patch, pytest.raises(KilledError):
        patch.setattr(Context, "checkpoint", checkpoint_and_die)
        train(rows, 2, request={"output": tmp_path / "killed"}, **options)
    for workers in (1, 3):
        events, output = [], shutil.copytree(tmp_path / "killed", tmp_path / str(workers))
        request = {"output": output, "resume": True}
        found = train(rows, workers, request=request, gang={"emit": events.append}, **options)
        assert_allclose(scores(found, rows), scores(expected, rows), atol=1e-4)
        assert_allclose([each.loss for each in found.history], [each.loss for each in expected.history], 1e-4)
        assert [event for event in events if event["kind"] == "warning"] == []
        assert [values["epoch"] for e in events for *_, values in e.get("points", ())] == ["2.0"] * workers
    assert_allclose(scores(train(rows, request=request, **options), rows), scores(expected, rows), atol=1e-4)
    with pytest.raises(UsageError, match="dim was 4 and is now 2, the features differ"):
        train(rows, request=request, features={"dense": "age"}, dim=2, **options)


@pytest.mark.parametrize("column", ROWS.column_names)
def test_a_run_resumes_on_its_rows_in_any_order_and_on_no_others(tmp_path, column):
    rows, options = ROWS[:40], SMALL | {"request": {"output": tmp_path, "resume": True}}
    train(rows, epochs=1, **options)
    assert len(train(rows.take(list(range(39, -1, -1))), 2, epochs=2, **options).history) == 2
    values = rows[column].to_pylist()
    # Lists only change places with others of their length, which their weights must share.
    order = sorted(range(40), key=lambda at: len(values[at]) if isinstance(values[at], list) else 0)
    for at, value in zip(order[-8:], [values[at] for at in order[-8:]][::-1], strict=True):
        values[at] = value
    changed = rows.set_column(rows.column_names.index(column), column, [values])
    with pytest.raises(DataError, match="training rows have changed"):
        train(changed, epochs=2, **options)
    with pytest.raises(DataError, match="validation rows have changed"):
        train(rows, epochs=2, validation=rows, **options)


def test_a_restart_resumes_only_its_own_run(tmp_path):
    def epochs(run, attempt):
        request = {"output": tmp_path}
        return len(
            train(
                ROWS[:24], request=request, gang={"attempt": attempt, "run_id": run}, epochs=3 - attempt
            ).history
        )

    assert [epochs("old", 0), epochs("old", 1), epochs("new", 1)] == [3, 3, 2]


def test_the_best_epoch_is_kept_and_patience_ends_the_run():
    held_out = clicks(60, 1)
    held_out = held_out.set_column(5, "clicked", pa.array(np.random.default_rng(0).random(60) < 0.5))
    trained = train(ROWS, validation=held_out, epochs=30, patience=2, **SMALL)
    losses = [epoch.validation.log_loss for epoch in trained.history]
    assert np.argmin(losses) == len(losses) - 3
    assert log_loss(held_out["clicked"], scores(trained, held_out)) == pytest.approx(min(losses), rel=1e-5)

    def evaluate(gang):
        return Scorer.load(trained, None, gang.device, gang.group).evaluate(
            gang.inputs["t"], trained.features.label
        )

    [found, *_] = run_gang(3, evaluate, {"t": held_out})
    assert found.auc == pytest.approx(roc_auc_score(held_out["clicked"], scores(trained, held_out)))


def test_a_users_module_trains_over_the_same_layer(device):
    options = {
        "model": "custom",
        "learning_rate": 0.05,
        "sparse_learning_rate": 0.3,
        "gang": {"device": device},
    }
    trained = train(ROWS, 2, request={"module": Product()}, epochs=4, shard_rows=10, **options)
    assert roc_auc_score(ROWS["clicked"], scores(trained, ROWS, [Product()], device)) > 0.9
    for module, message in (([], "module=YourModule"), ([nn.Linear(1, 1)], "do not fit this Linear")):
        with pytest.raises(UsageError, match=message):
            scores(trained, ROWS, module)
    wrong = Product()
    wrong.out = nn.LazyLinear(2)
    with pytest.raises(UsageError, match=r"a logit for each of 2 rows, not shape \(2, 2\)"):
        train(ROWS, request={"module": wrong}, **options)


def test_bad_runs_are_explained():
    wild = ROWS.set_column(0, "age", pa.array(np.full(len(ROWS), 3e38)))
    with pytest.raises(NumericalError, match="loss became NaN"):
        train(wild, features={"dense": Dense("age", transform="none")}, learning_rate=10)
    with pytest.raises(DataError, match="third value, 2"):
        train(ROWS, validation=ROWS[:1].set_column(5, "clicked", pa.array([2])))
    with pytest.raises(DataError, match="no rows"):
        train(ROWS[:0])
    with pytest.raises(DataError, match="validation table has no rows"):
        train(ROWS, validation=ROWS[:0])


def stepped(device, model, features, prepare, **settings):
    """The wide or first table after a few steps, the last of another size."""
    fitted = fit(ROWS, "clicked", **features)
    config = TrainingConfig(
        model=model, dim=4, hidden=(8,), batch_size=20, sparse_optimizer="sgd", **settings
    )
    layer = make_layer(config.for_rows(1, validated=False), fitted, Group(), torch.device(device))
    network = networks.draw_weights(networks.build(config, fitted), 0)
    stepper, start = Stepper(config, network.to(device), layer, fitted.label, Group()), layer.vectors("user")
    prepare(stepper)
    for rows in ROWS.to_batches(20):
        batch = fitted(rows)
        stepper(
            batch | {name: torch.from_numpy(batch[name]).to(device) for name in ("dense", "ids", "label")}
        )
    return layer.vectors("user") - start, stepper


PLAIN = {"dense": ["age"], "categorical": ["user", "item"]}


@pytest.mark.parametrize("model", MODELS)
def test_mixed_precision_stays_close_to_float32(model, device):
    exact, _ = stepped(device, model, PLAIN, lambda stepper: None, gpu_precision="fp32")
    mixed, _ = stepped(device, model, PLAIN, lambda stepper: setattr(stepper, "autocasts", True))
    assert 0 < (mixed - exact).norm() < 0.15 * exact.norm()


@pytest.mark.parametrize("features", [PLAIN, FEATURES], ids=["whole step", "network only"])
def test_steps_for_a_cuda_graph_match_eager_ones(features, device):
    def without_a_gpu(stepper):
        stepper.replay = stepper.replay or (lambda function, inputs: function(*(x.clone() for x in inputs)))

    eager, _ = stepped(device, "dlrm", features, lambda stepper: None, gpu_precision="fp32", cuda_graph=False)
    graphed, _ = stepped(device, "dlrm", features, without_a_gpu, gpu_precision="fp32")
    torch.testing.assert_close(graphed, eager)
