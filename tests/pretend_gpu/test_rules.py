"""The rules of CUDA that the pretend GPU must keep. On a card, these check that they are CUDA's."""

import pytest
import torch


@pytest.fixture
def ones(device):
    if device == "cpu":
        pytest.skip("these are a GPU's rules")
    return torch.ones(3, device=device)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda ones: ones + torch.ones(3),
        lambda ones: ones.numpy(),
        lambda ones: torch.ones(3)[ones.long()],
        lambda ones: ones.index_add(0, torch.arange(3), ones),
        lambda ones: torch.rand(3, device=ones.device, generator=torch.Generator()),
        lambda ones: ones.long() @ ones.long(),
        lambda ones: torch.autograd.grad(ones.requires_grad_().square().sum(), ones)[0].numpy(),
    ],
)
def test_mistakes_of_placement_fail(ones, mistake):
    with pytest.raises((RuntimeError, TypeError)):
        mistake(ones)


def test_a_graph_runs_only_when_replayed(ones):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = 2 * ones.add_(1)
    assert ones.tolist() == [1] * 3
    graph.replay()
    graph.replay()
    assert doubled.tolist() == [6] * 3
