import dataclasses

import pyarrow.csv
import pytest
import torch

from flink_gpu.compute.embeddings import evaluation, stepping, trainer
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.decoders import BUILT_IN
from flink_gpu.compute.embeddings.gradients import TorchGradients
from flink_gpu.compute.embeddings.judging import evaluate
from tests.embeddings.reference import families, problem

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("model", ["transe", "rotate"])
@pytest.mark.parametrize(("way", "precision"), [("torch", "tf32"), ("fused", "tf32"), ("fused", "bf16")])
def test_a_negative_that_lies_on_its_query_gives_no_wild_gradient(model, way, precision):
    config, entities, relations, batch = problem({"model": model, "gpu_precision": precision}, "cuda")
    entities, relations = entities[:1] + 1e-4 * entities, torch.zeros_like(relations)
    gradients = (
        TorchGradients(config, BUILT_IN[model]) if way == "torch" else stepping._triton_gradients(config)
    )
    with stepping.float32_products(GPU, "tf32"):
        # The rounding of a product may fall either way.
        found = [gradients(entities * scale, relations, batch).entities for scale in (1, 1.1, 1.3, 1.7)]
    # A distance's gradient has length one, and the loss shares out the queries' weights.
    assert max(each.norm(dim=1).max() for each in found) < 4 * batch.weights_CQ.sum()


def test_rounding_to_bf16_favours_neither_a_target_nor_its_negatives():
    config, entities, relations, batch = problem({"model": "distmult", "gpu_precision": "bf16"}, "cuda")
    # Equal vectors make every score the same, so only the rounding of the negatives' scores moves the loss.
    entities, relations = torch.ones_like(entities), torch.ones_like(relations)
    gradients = stepping._triton_gradients(config)
    exact, below, above = (
        gradients(entities * scale, relations, batch).loss.item() for scale in (1, 1 - 2**-14, 1 + 2**-14)
    )
    assert [below, above] == pytest.approx([exact] * 2, rel=2e-3)


@pytest.mark.parametrize("model", ["transe", "rotate"])
def test_distances_reach_their_float32_mrr_at_the_default_precision(data, model):
    names = pyarrow.csv.ReadOptions(column_names=["head", "relation", "tail"])
    train, test = (
        pyarrow.csv.read_csv(data / "umls" / f"{split}.tsv", names, pyarrow.csv.ParseOptions(delimiter="\t"))
        for split in ("train", "test")
    )
    default = TrainingConfig(model=model, epochs=4, fused=False)
    found, exact = (
        evaluate(trainer.train(train, config, GPU), test, [train]).mrr
        for config in (default, dataclasses.replace(default, gpu_precision="fp32"))
    )
    assert found > exact - 0.02


@pytest.mark.torch_internals
def test_a_decoder_module_may_read_torchs_tf32_switches():
    class Asking(torch.nn.Module):
        relation_dim = 4

        def forward(self, head, relation):
            is_allowed = torch.backends.cuda.matmul.allow_tf32
            assert is_allowed == (torch.get_float32_matmul_precision() == "high")
            return head + relation.sum(-1, keepdim=True)

    trainer.train(families()[0], TrainingConfig(model="custom", dim=8, epochs=1), GPU, module=Asking())
    assert not torch.backends.cuda.matmul.allow_tf32


def test_validation_scores_within_the_device_budget(monkeypatch):
    train, test = families()
    tiles, count_above = [], evaluation._count_above

    def measuring(scores, *rest):
        tiles.append(scores.nbytes)
        return count_above(scores, *rest)

    monkeypatch.setattr(evaluation, "_count_above", measuring)
    config = TrainingConfig(dim=8, epochs=1, fused=False, device_budget=128 << 10)
    trainer.train(train, config, GPU, validation=test)
    assert 2 * max(tiles) <= config.device_budget / 16


@pytest.mark.pretend_gpu
def test_offloads_default_budget_does_not_count_live_tensors_as_free():
    from flink_gpu.compute.training.offload import default_budget

    before = default_budget(GPU)
    held = torch.empty(1 << 28, dtype=torch.uint8, device=GPU)
    assert default_budget(GPU) <= before - held.nbytes // 2 + (1 << 20)
