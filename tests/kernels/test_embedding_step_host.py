import math
import shutil

import pytest
import torch

from flink_gpu.compute.embeddings import stepping, trainer
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.gradients import TorchGradients
from flink_gpu.kernels import host
from tests.embeddings.reference import CASES, assert_gradients, families, problem

pytestmark = pytest.mark.skipif(shutil.which("cc") is None, reason="no C compiler")
CPU = torch.device("cpu")
COVERED = ["dot-softmax", "distmult-softmax", "complex-softmax", "odd-width", "several-tiles", "all-entities"]


def train(**settings):
    return trainer.train(families()[0], TrainingConfig(dim=16, epochs=2, negatives=8, **settings), CPU)


@pytest.mark.parametrize("case", COVERED)
def test_kernels_match_autograd(case):
    config, *arguments = problem(CASES[case])
    assert stepping.choose_path(config, 9, 3, CPU) == stepping.StepPath(fused=True)
    assert_gradients(stepping._host_gradients(config)(*arguments), config, *arguments, tolerance=1e-5)


@pytest.mark.parametrize("scale", [0.0, 3.0, 100.0])
def test_extreme_scores_match_torch(scale):
    config, entities, relations, batch = problem({"model": "complex"})
    arguments = scale * entities, scale * relations, batch
    expected = TorchGradients(config, stepping.BUILT_IN["complex"])(*arguments)
    for found, wanted in zip(stepping._host_gradients(config)(*arguments), expected, strict=True):
        assert (found - wanted).norm() <= 1e-4 * wanted.norm()


def test_a_nan_among_the_negatives_reaches_the_loss():
    config, entities, relations, batch = problem(CASES["several-tiles"])
    entities[batch.entity_ids[batch.weights_CQ.numel() + 500]] = math.nan
    assert stepping._host_gradients(config)(entities, relations, batch).loss.isnan()


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    models = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        models.append(train(batch_size=200))
    assert torch.equal(models[0].entities_ED, models[1].entities_ED)


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-cc", "no C compiler"), ("false", "cannot compile")]
)
def test_without_a_working_compiler_torch_runs_and_says_so(compiler, reason, monkeypatch, caplog):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(host, "load", host.load.__wrapped__)
    model = train()
    assert model.run["step_path"].startswith("torch (") and reason in model.run["step_path"]
    assert reason in caplog.text
    assert torch.equal(model.entities_ED, train(fused=False).entities_ED)
