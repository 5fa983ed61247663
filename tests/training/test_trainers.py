"""What every built-in trainer does alike, through real Flink: restarts, logs, and a GPU that is too small."""

import dataclasses
import logging
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import flink_gpu as gpu
from tests.embeddings.reference import families
from tests.recommend.gangs import clicks

pytestmark = pytest.mark.flink
EDGES, HELD_OUT = families(4, 6)
NODES = sorted(set(EDGES["head"].to_pylist()))
LABELS = pa.table({"id": NODES, "label": np.arange(len(NODES)) % 2})
FOR_EVER = {"restart-strategy.type": "exponential-delay"}


class Fragile(torch.nn.Module):
    """Fails once, as soon as `trigger` exists and it is training."""

    def __init__(self, trigger=None, fault=None):
        super().__init__()
        self.scale, self.trigger, self.fault = torch.nn.Parameter(torch.ones(())), trigger, fault

    def strike(self):
        if self.training and self.trigger and Path(self.trigger).exists() and not self.fault.exists():
            self.fault.touch()
            if self.fault.name == "memory":
                raise torch.OutOfMemoryError("CUDA out of memory")
            os._exit(1)


class Decoder(Fragile):
    def forward(self, head, relation):
        self.strike()
        return self.scale * head * relation


class Network(Fragile):
    def forward(self, dense, embedded):
        self.strike()
        return self.scale * (embedded["user"] * embedded["item"]).sum(1)


def embeddings(t_env, fragile=(), **keywords):
    edges, validation = gpu.from_arrow(t_env, EDGES), gpu.from_arrow(t_env, HELD_OUT)
    settings = {"dim": 8, "epochs": 4, "validation": validation} | keywords
    return gpu.embeddings.train(edges, Decoder(*fragile), **settings)


def partitioned(t_env, fragile=(), **keywords):
    return embeddings(t_env, fragile, partitions=4, **keywords)


def encoder(t_env, fragile=(), **keywords):
    return embeddings(t_env, fragile, encoder="graphsage", **keywords)


def classifier(t_env, **keywords):
    edges, labels, validation = (gpu.from_arrow(t_env, rows) for rows in (EDGES, LABELS[4:], LABELS[:4]))
    return gpu.embeddings.train_classifier(edges, labels, validation=validation, epochs=4, **keywords)


def recommender(t_env, fragile=(), **keywords):
    rows, validation = gpu.from_arrow(t_env, clicks()), gpu.from_arrow(t_env, clicks(seed=1))
    settings = {"categorical": ["user", "item"], "epochs": 4, "workers": 1, "validation": validation}
    return gpu.recommend.train(rows, "clicked", model=Network(*fragile), **settings | keywords)


def losses(model):
    return [epoch.loss for epoch in model.history]


@pytest.mark.parametrize("train", [embeddings, partitioned, encoder, classifier, recommender])
def test_each_epoch_reaches_the_callback_and_tensorboard(t_env, tmp_path, train):
    records = []
    model = train(t_env, output=tmp_path, on_log=records.append)
    epochs = [record for record in records if "epoch" in record.values]
    assert [(each.values["epoch"], each.values["epoch_loss"]) for each in epochs] == [
        *enumerate(losses(model), start=1)
    ]
    assert any(name.startswith("validation_") for name in epochs[0].values)
    charted = EventAccumulator(str(tmp_path / "tensorboard" / "rank-0")).Reload().Scalars("epoch_loss")
    assert [point.value for point in charted] == pytest.approx(losses(model))
    assert [point.step for point in charted] == sorted({record.step for record in epochs})


@pytest.mark.parametrize(
    ("train", "asked"),
    [(embeddings, "strategy"), (partitioned, "restarts"), (encoder, "strategy"), (recommender, "strategy")],
)
def test_a_killed_rank_goes_on_from_its_checkpoint(make_env, tmp_path, caplog, train, asked):
    t_env = make_env(1, config=FOR_EVER if asked == "strategy" else {})
    keywords = {"restarts": 1} if asked == "restarts" else {}
    if train is recommender:
        trigger = tmp_path / "model" / "checkpoints" / "00000002" / "manifest.json"
    else:
        trigger, keywords["checkpoint_every"] = tmp_path / "model" / "checkpoint" / "model.json", 2
    with caplog.at_level(logging.INFO, "flink_gpu"):
        model = train(t_env, (trigger, tmp_path / "killed"), output=tmp_path / "model", **keywords)
    assert (tmp_path / "killed").exists() and "Resuming after epoch 2" in caplog.messages
    assert losses(model) == pytest.approx(losses(train(t_env)), rel=1e-5)


def test_without_a_strategy_a_killed_rank_fails_the_call(t_env, tmp_path):
    with pytest.raises(gpu.GangError, match="exited with code 1"):
        embeddings(t_env, (tmp_path, tmp_path / "killed"))


def test_a_restart_does_not_resume_the_finished_run_of_another_call(t_env, tmp_path):
    embeddings(t_env, output=tmp_path / "model", seed=1)
    model = embeddings(t_env, (tmp_path, tmp_path / "killed"), output=tmp_path / "model", restarts=1)
    assert losses(model) == pytest.approx(losses(embeddings(t_env)))


def test_what_would_only_fail_again_is_not_restarted(make_env):
    t_env = make_env(1, config=FOR_EVER)
    with pytest.raises(gpu.NumericalError, match="Lower learning_rate"):
        embeddings(t_env, optimizer="sgd", learning_rate=1e8)
    with pytest.raises(gpu.DataError, match="no edges to train on"):
        gpu.embeddings.train(gpu.from_arrow(t_env, EDGES[:0]))


@pytest.mark.parametrize("train", [embeddings, partitioned, encoder, recommender])
def test_a_gpu_that_is_too_small_gives_way_to_the_cpu(make_env, t_env, tmp_path, caplog, train):
    with_gpu = make_env(1, config={"gpu.testing.simulated-gpus": 1, "gpu.device": "auto"})
    records = []
    with caplog.at_level(logging.INFO, "flink_gpu"):
        model = train(with_gpu, (tmp_path, tmp_path / "memory"), on_log=records.append)
    assert any("did not fit on simulated:0, and continues on the CPU" in line for line in caplog.messages)
    assert losses(model) == pytest.approx(losses(train(t_env)), rel=1e-5)


@pytest.mark.parametrize("demand", [{"device": "cuda"}, {"device_budget": "900 mb"}])
def test_a_gpu_or_a_budget_that_was_asked_for_is_not_set_aside(make_env, tmp_path, demand):
    with_gpu = make_env(1, config={"gpu.testing.simulated-gpus": 1, "gpu.device": "auto"})
    with pytest.raises(gpu.OutOfMemoryError):
        encoder(with_gpu, (tmp_path, tmp_path / "memory"), **demand)


def test_training_goes_on_where_the_client_cannot_write_its_charts(t_env, tmp_path, caplog):
    (tmp_path / "tensorboard").touch()
    assert len(embeddings(t_env, output=tmp_path).history) == 4
    assert "No more TensorBoard files" in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t_env: recommender(t_env, cuda_graph=True), "Leave out cuda_graph"),
        (lambda t_env: gpu.recommend.Categorical("tags", pooling=None), "cannot have pooling=None"),
        (lambda t_env: embeddings(t_env, validation=None, validation_edges=5), "Pass validation"),
        (lambda t_env: embeddings(t_env, validation=None, patience=2), "Pass validation"),
        (lambda t_env: embeddings(t_env, epochs=1).evaluate(HELD_OUT, seed=3), "Pass candidates"),
        (lambda t_env: classifier(t_env, restarts=-1), "restarts must be a whole number"),
        (lambda t_env: recommender(t_env, resume=True), "Pass output"),
    ],
)
def test_an_option_that_could_have_no_effect_is_refused(t_env, call, message):
    with pytest.raises(gpu.UsageError, match=message):
        call(t_env)


def test_a_models_own_settings_can_be_passed_again(t_env):
    edges = gpu.from_arrow(t_env, EDGES)
    first = gpu.embeddings.train(edges, dim=8, epochs=1)
    assert losses(gpu.embeddings.train(edges, **dataclasses.asdict(first.config))) == losses(first)
