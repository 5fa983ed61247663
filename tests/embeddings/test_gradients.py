import dataclasses

import pytest
import torch

from flink_gpu.compute.embeddings import decoders
from flink_gpu.compute.embeddings.decoders import BUILT_IN
from flink_gpu.compute.embeddings.gradients import TorchGradients
from flink_gpu.compute.embeddings.module_decoders import make_decoder
from flink_gpu.compute.embeddings.stepping import StepPath, Stepper
from flink_gpu.errors import UsageError
from tests.embeddings.reference import CASES, LOSSES, assert_gradients, expected_gradients, problem


class Query(torch.nn.Module):
    def forward(self, head, relation):
        return head * relation


class Score(torch.nn.Module):
    def forward(self, head, relation, tail):
        return (head * relation * tail).sum(-1)


@pytest.mark.parametrize("case", CASES)
def test_written_gradients_match_autograd(device, case):
    config, *arguments = problem(CASES[case], device)
    assert_gradients(TorchGradients(config, BUILT_IN[config.model])(*arguments), config, *arguments)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("module", [Query, Score])
def test_a_module_gets_the_gradients_of_its_built_in_twin(device, module, loss, monkeypatch):
    monkeypatch.setattr(decoders, "_BROADCAST_ELEMENTS", 400)
    config, *arguments = problem({"model": "distmult", "loss": loss}, device)
    assert_gradients(TorchGradients(config, make_decoder("custom", module()))(*arguments), config, *arguments)


@pytest.mark.parametrize("model", ["complex", "distmult", "transe", "rotate", Query, Score])
def test_a_step_with_relation_prediction_descends_the_whole_loss(device, model):
    decoder = BUILT_IN.get(model) or make_decoder("custom", model())
    name = model if model in BUILT_IN else "distmult"
    config, entities, relations, batch = problem({"model": name, "relation_loss": 0.4}, device)
    loss, *gradients = expected_gradients(config, entities, relations, batch)
    tables = entities.clone(), relations.clone()
    descent = dataclasses.replace(config, optimizer="sgd", learning_rate=1.0)
    stepper = Stepper(descent, decoder, *tables, StepPath())
    stepper(batch)
    assert stepper.loss.item() == pytest.approx(loss, rel=1e-5)
    for before, after, gradient in zip((entities, relations), tables, gradients, strict=True):
        torch.testing.assert_close((before - after).cpu(), gradient.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model", ["complex", "transe"])
@pytest.mark.parametrize("scale", [0.0, 100.0])
@pytest.mark.parametrize("loss", LOSSES)
def test_zero_and_huge_scores_give_finite_gradients(model, scale, loss):
    config, entities, relations, batch = problem({"model": model, "loss": loss})
    found = TorchGradients(config, BUILT_IN[model])(scale * entities, scale * relations, batch)
    assert all(part.isfinite().all() for part in found)


def test_modules_of_the_wrong_form_are_refused():
    class Flat(torch.nn.Module):
        def forward(self, head, relation):
            return (head * relation).sum(-1)

    with pytest.raises(UsageError, match=r"must take \(head, relation\)"):
        make_decoder("custom", torch.nn.Linear(2, 2))
    with pytest.raises(UsageError, match=r"returned shape \(3,\), where shape \(3, 2\)"):
        make_decoder("custom", Flat()).score(*torch.ones(3, 3, 2))
