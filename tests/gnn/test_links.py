import numpy as np
import pyarrow as pa
import pytest
import torch

import flink_gpu as gpu
from flink_gpu.compute.embeddings.gnn import applying
from flink_gpu.compute.embeddings.gnn.config import ENCODERS
from flink_gpu.compute.embeddings.gnn.network import Network
from flink_gpu.compute.embeddings.partitioned.placement import Budget

DISK = {"buffer_partitions": 2, "placement": "disk"}
CLIQUES, SIZE = 12, 6


def cliques(prefix="n"):
    """Training and test edges of small cliques, and features that name each node's clique."""
    pairs = [(a, b) for a in range(CLIQUES * SIZE) for b in range(a) if a // SIZE == b // SIZE]
    pairs = np.random.default_rng(0).permutation(pairs)
    names = np.array([f"{prefix}{node}" for node in range(CLIQUES * SIZE)])
    edges = pa.table({"head": names[pairs[:, 0]], "tail": names[pairs[:, 1]]})
    features = pa.table({"id": names, "vector": np.eye(CLIQUES).repeat(SIZE, 0).tolist()})
    return edges[20:], edges[:20], features


TRAIN, TEST, FEATURES = cliques()
# Chance is 0.07. Edges are stored one way, so a node's other mates count against it.
LEARNT = 0.25


def vectors(model):
    names, matrix = model.to_numpy()
    return matrix[np.argsort(names)]


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize(("partitions", "place"), [(1, {}), (4, DISK)])
def test_held_out_edges_rank_high(lab, encoder, partitions, place, device):
    graph = lab.graph(TRAIN, partitions, validation=TEST)
    model = lab.link(graph, device=device, encoder=encoder, epochs=4, model="distmult", **place)
    mrr = model.evaluate(TEST, [TRAIN], device="cpu").mrr
    assert mrr > LEARNT and mrr == pytest.approx(max(epoch.mrr for epoch in model.history), abs=1e-3)
    assert any(epoch.swaps for epoch in model.history) == (partitions > 1)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "transe", "loss": "margin", "optimizer": "adam", "layers": 2, "dropout": 0.1},
        {"loss": "self_adversarial", "negatives": 20, "chunks": 2, "optimizer": "rowwise_adagrad"},
        {"model": "dot", "fused": False, "optimizer": "sgd", "sampler": "batch", "embedding_dim": 24},
    ],
)
def test_other_decoders_losses_and_optimizers_learn(lab, settings, device):
    model = lab.link(lab.graph(TRAIN), device=device, epochs=8, **settings)
    assert model.evaluate(TEST, [TRAIN], device="cpu").mrr > LEARNT


def test_an_edge_is_not_in_the_neighbourhood_from_which_it_is_predicted(lab, monkeypatch):
    hidden, encode = [], Network.encode

    def spy(network, seeds, generator, pairs):
        hidden.extend(pairs.tolist())
        return encode(network, seeds, generator, pairs)

    monkeypatch.setattr(Network, "encode", spy)
    graph = lab.graph(TRAIN)
    lab.link(graph, epochs=1, negatives=8, chunks=2)
    assert set(map(tuple, hidden)) == set(map(tuple, graph.bucket((0, 0)).triples_T3[:, ::2].tolist()))


def test_features_alone_give_vectors_to_nodes_that_training_never_saw(lab):
    source, output = lab.folder(), lab.folder()
    lab.link(lab.graph(TRAIN, nodes=FEATURES), source, epochs=6, model="dot", encoder_learning_rate=0.02)
    edges, test, features = cliques("new")
    applying.apply(source, lab.graph(edges, 2, nodes=features), torch.device("cpu"), output, Budget(1 << 30))
    assert gpu.embeddings.load(output).evaluate(test, [edges], device="cpu").mrr > LEARNT


def test_a_saved_model_keeps_its_encoder_and_learned_inputs(lab):
    model = lab.link(lab.graph(TRAIN, 3, nodes=FEATURES), epochs=3, embedding_dim=8)
    assert (model.run["embedding_dim"], model.run["neighbors"]) == (8, [10])
    model.save(source := lab.folder())
    graph, output = lab.graph(TRAIN, 2, nodes=FEATURES, salt=1), lab.folder()
    applying.apply(source, graph, torch.device("cpu"), output, Budget(1 << 30))
    np.testing.assert_allclose(vectors(gpu.embeddings.load(output)), vectors(model), atol=1e-5)
    warm = lab.link(graph, epochs=1, embedding_dim=8, warm_start=source)
    assert warm.history[0].loss < model.history[1].loss


class Bilinear(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = torch.nn.Parameter(torch.eye(16))

    def forward(self, head, relation):
        return head @ self.matrix + relation


@pytest.mark.parametrize("settings", [{"optimizer": "adam"}, {"model": "custom", "module": Bilinear()}])
def test_a_resumed_run_equals_an_uninterrupted_one(lab, settings):
    graph, folder = lab.graph(TRAIN, 4), lab.folder()
    lab.link(graph, folder, epochs=1, dropout=0.2, **settings, **DISK)
    resumed = lab.link(graph, folder, epochs=2, resume=True, dropout=0.2, **settings, **DISK)
    whole = lab.link(graph, epochs=2, dropout=0.2, **settings, **DISK)
    assert (vectors(resumed) == vectors(whole)).all()
    assert resumed.predict("n0", k=3) == whole.predict("n0", k=3)


def test_a_budget_moves_training_to_the_buffer(lab):
    graph = lab.graph(TRAIN, 8)
    runs = [lab.link(graph, epochs=1, dim=64, memory_budget=budget).run for budget in ("10 mb", "830 kb")]
    assert [run["placement"] for run in runs] == ["device", "disk"] and runs[1]["buffer_partitions"] <= 4


@pytest.mark.parametrize("encoder", ENCODERS)
def test_five_edges_in_eight_partitions(lab, encoder):
    edges = pa.table(
        {"head": [101, 101, 7, 8, 8], "tail": [124836179, 7, 124836179, 8, 9], "weight": range(5)}
    )
    graph = lab.graph(edges, 8, nodes=pa.table({"id": [5]}))
    model = lab.link(graph, encoder=encoder, epochs=2, **DISK)
    assert {answer.id for answer in model.predict("101")} == {"101", "124836179", "5", "7", "8", "9"}
