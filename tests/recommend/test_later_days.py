"""Starting from yesterday's model, and scoring with one that stays in its folder."""

import pickle

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

import flink_gpu as gpu
from flink_gpu.compute import bundles
from flink_gpu.compute.recommend import layer, network_files
from flink_gpu.compute.recommend.network_files import Recommender
from tests.recommend.gangs import FEATURES, clicks, scores, train

MONDAY = clicks(400)
# Users 0 to 3 stay away, and four new ones come.
TUESDAY = clicks(400, seed=1)
TUESDAY = TUESDAY.set_column(1, "user", pc.replace_substring_regex(TUESDAY["user"], "u([0-3])", r"new\1"))
TUESDAY = TUESDAY.set_column(0, "age", pc.add(TUESDAY["age"], 5))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_warm_start_keeps_what_was_learnt_and_adds_new_values(t_env, workers, tmp_path):
    old = train(MONDAY, epochs=15, model="dcn_v2", shard_rows=4, request={"output": tmp_path})
    today = gpu.from_arrow(t_env, TUESDAY)
    new = gpu.recommend.train(
        today, "clicked", warm_start=tmp_path, output=tmp_path, epochs=8, workers=workers, shard_rows=4
    )
    users = new.features.known["user"].to_pylist()
    assert users[:8] == old.features.known["user"].to_pylist() and sorted(users[8:]) == [
        f"new{at}" for at in range(4)
    ]
    assert (new.config.model, new.config.dim) == ("dcn_v2", 4)
    assert new.features.scalings[0].means == old.features.scalings[0].means
    stored, away = Recommender(bundles.Bundle.read(tmp_path)), 2 + users.index("u0")
    assert torch.equal(stored.vectors("user")[away], old.vectors("user")[away])
    assert min(new.evaluate(each).auc for each in (today, gpu.from_arrow(t_env, MONDAY))) > 0.97


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dim": 8}, "dim was 4 and is now 8"),
        ({"categorical": ["user"]}, "the features differ"),
        ({"positive": False}, "the label differs"),
    ],
)
def test_a_warm_start_of_another_shape_is_refused(t_env, change, message, tmp_path):
    train(MONDAY, request={"output": tmp_path})
    with pytest.raises(gpu.UsageError, match=message):
        gpu.recommend.train(gpu.from_arrow(t_env, TUESDAY), "clicked", warm_start=tmp_path, **change)


def test_tables_that_stay_in_their_files_give_the_same_scores(device, tmp_path, monkeypatch):
    monkeypatch.setattr(layer, "_PIECE_VALUES", 12)
    monkeypatch.setattr(network_files, "_FILE_BYTES", 200)
    whole = train(MONDAY, 3, features=FEATURES, shard_rows=9, request={"output": tmp_path / "model"})
    monkeypatch.setattr(bundles, "_LARGEST_IN_MEMORY", 100)
    bundle = pickle.loads(pickle.dumps(bundles.Bundle.read(tmp_path / "model"), 5))
    assert set(bundle.files) == {"features", "network"} and bundle.nbytes == whole.bundle.nbytes
    np.testing.assert_allclose(
        scores(Recommender(bundle), TUESDAY, device=device), scores(whole, TUESDAY), atol=1e-6
    )
    bundle.write(tmp_path / "copy")
    assert bundles.Bundle.read(tmp_path / "copy", in_memory=True).files == whole.bundle.files


def test_flink_scores_and_evaluates_from_the_folder(t_env, tmp_path):
    whole, rows = train(MONDAY, request={"output": tmp_path}), gpu.from_arrow(t_env, TUESDAY)
    model = gpu.recommend.load(tmp_path, in_memory=False)
    assert model.stays_in_its_folder
    found = gpu.to_arrow(model.predict(rows))
    np.testing.assert_allclose(found["score"], scores(whole, found), atol=1e-6)
    expected = gpu.recommend.load(tmp_path).evaluate(rows, workers=1)
    assert model.evaluate(rows, workers=2).log_loss == pytest.approx(expected.log_loss)
    next(tmp_path.glob("tables-*")).unlink()
    with pytest.raises(gpu.StorageError, match="missing or damaged"):
        model.evaluate(rows)
