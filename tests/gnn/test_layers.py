import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flink_gpu.compute.embeddings.gnn.config import ENCODERS, EncoderConfig
from flink_gpu.compute.embeddings.gnn.encoder import Encoder, EncoderOptimizer, _dropped
from flink_gpu.compute.embeddings.gnn.neighborhoods import Hop, NeighborSampler
from tests.gnn import reference

NODES = 12
# A repeat, a reversed repeat, a loop and a hub. Nodes 10 and 11 have no neighbour.
PAIRS = [(0, 1), (0, 1), (1, 0), (10, 10), (2, 3), (8, 9), *((4, other) for other in (0, 1, 2, 5, 6, 7))]


def graph_of(pairs, nodes, device="cpu"):
    return Hop.undirected(*torch.tensor(pairs, dtype=torch.int64, device=device).view(-1, 2).T, nodes)


def encoder_of(kind, features, device="cpu", **settings):
    config = EncoderConfig(encoder=kind, layers=2, hidden_dim=6, **settings).for_links(4, has_features=True)
    encoder = Encoder(config, features, 4, is_classifier=False).double()
    generator = torch.Generator().manual_seed(0)
    for parameter in encoder.parameters():
        parameter.data.normal_(generator=generator)
    return encoder.to(device)


def neighbors_of(sample, hop):
    block = sample.blocks[-1 - hop]
    parts = sample.nodes_S[block.sources_M].split(block.counts().tolist())
    return {int(node): part.tolist() for node, part in zip(sample.nodes_S, parts, strict=False)}


@pytest.mark.parametrize("features", [3, 9])
@pytest.mark.parametrize(
    ("kind", "residual"), [("graphsage", True), ("gcn", False), ("gcn", True), ("gat", False), ("gat", True)]
)
def test_a_whole_neighbourhood_gives_the_dense_result(kind, residual, features, device):
    encoder, graph = encoder_of(kind, features, device, residual=residual), graph_of(PAIRS, NODES, device)
    rows = np.random.default_rng(0).normal(size=(NODES, features))
    weights = {name: value.cpu().numpy() for name, value in encoder.state_dict().items()}
    expected = reference.encode(kind, weights, reference.adjacency(PAIRS, NODES), rows)
    seeds = torch.tensor([11, 3, 0, 10, 4], device=device)
    nodes, blocks = NeighborSampler(graph, (-1, 6)).sample(seeds, torch.Generator(device))
    found = encoder(torch.tensor(rows, device=device)[nodes], graph.counts().double()[nodes], blocks)
    np.testing.assert_allclose(found.detach().cpu(), expected[seeds.cpu()], rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("kind", ENCODERS)
@pytest.mark.parametrize("pairs", [PAIRS, []])
def test_gradients_match_finite_differences(kind, pairs):
    encoder, graph = encoder_of(kind, 3), graph_of(pairs, NODES)
    rows = torch.randn(NODES, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    inputs = (rows.requires_grad_(), *encoder.parameters())
    assert torch.autograd.gradcheck(
        lambda rows, *_: encoder(rows, graph.counts().double(), [graph, graph]), inputs, fast_mode=True
    )


def test_attention_survives_huge_scores():
    encoder, graph = encoder_of("gat", 3).float(), graph_of(PAIRS, NODES)
    rows = 1e4 * torch.randn(NODES, 3, generator=torch.Generator().manual_seed(0))
    encoder(rows, graph.counts().float(), [graph, graph]).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in encoder.parameters())


@given(
    pairs=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=60),
    fanouts=st.lists(st.sampled_from([-1, 1, 2, 5]), min_size=1, max_size=3),
    seeds=st.lists(st.integers(0, 9), min_size=1, unique=True),
)
def test_samples_are_distinct_true_neighbours_up_to_the_fanout(pairs, fanouts, seeds, device):
    matrix = reference.adjacency(pairs, 10)
    sampler = NeighborSampler(graph_of(pairs, 10, device), fanouts)
    for _ in range(2):
        sample = sampler.sample(torch.tensor(seeds, device=device), torch.Generator(device))
        nodes = sample.nodes_S.tolist()
        assert nodes[: len(seeds)] == seeds and len(set(nodes)) == len(nodes)
        for hop, fanout in enumerate(fanouts):
            for node, drawn in neighbors_of(sample, hop).items():
                degree = matrix[node].sum()
                assert len(set(drawn)) == len(drawn) == (degree if fanout < 0 else min(degree, fanout))
                assert matrix[node, drawn].all()


def test_every_neighbour_has_the_same_chance(device):
    hubs, leaves = 3000, 7
    pairs = [(leaves + hub, leaf) for hub in range(hubs) for leaf in range(leaves)]
    sampler = NeighborSampler(graph_of(pairs, hubs + leaves, device), [3])
    sample = sampler.sample(
        torch.arange(hubs, device=device) + leaves, torch.Generator(device).manual_seed(0)
    )
    chances = sample.nodes_S[sample.blocks[0].sources_M].bincount() / hubs
    np.testing.assert_allclose(chances.cpu(), 3 / leaves, atol=0.03)


def test_hidden_pairs_pass_no_message_in_either_direction_at_any_hop():
    sampler = NeighborSampler(graph_of(PAIRS, NODES), (-1, -1))
    sample = sampler.sample(torch.tensor([0, 4]), torch.Generator(), torch.tensor([[4, 0], [2, 3]]))
    for hop in range(2):
        assert neighbors_of(sample, hop)[0] == [1] and neighbors_of(sample, hop)[4] == [1, 2, 5, 6, 7]
    assert neighbors_of(sample, 1)[2] == [4]


def test_dropout_keeps_the_mean(device):
    rows = _dropped(torch.ones(333, 101, device=device), 0.3, torch.Generator(device).manual_seed(0))
    assert (rows == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)
    assert rows.max().item() == pytest.approx(1 / 0.7)


def test_the_optimizer_is_adam_with_an_l2_penalty():
    encoder, graph = encoder_of("gcn", 3, weight_decay=0.1).float(), graph_of(PAIRS, NODES)
    optimizer, rate = EncoderOptimizer(encoder), encoder.config.encoder_learning_rate
    values = [parameter.detach().double().clone() for parameter in encoder.parameters()]
    means, squares = [0] * len(values), [0] * len(values)
    for step in (1, 2, 3):
        encoder(torch.ones(NODES, 3), graph.counts().float(), [graph, graph]).square().sum().backward()
        for at, parameter in enumerate(encoder.parameters()):
            gradient = parameter.grad.double() / NODES + 0.1 * values[at]
            means[at], squares[at] = (
                0.9 * means[at] + 0.1 * gradient,
                0.999 * squares[at] + 0.001 * gradient**2,
            )
            values[at] -= rate * means[at] / (1 - 0.9**step) / (squares[at] / (1 - 0.999**step)).sqrt()
        optimizer.step(NODES)
    for parameter, value in zip(encoder.parameters(), values, strict=True):
        np.testing.assert_allclose(parameter.detach(), value, atol=1e-5)
