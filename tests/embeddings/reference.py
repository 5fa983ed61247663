"""Scores and losses from their textbook definitions, in float64 under autograd."""

import itertools

import pyarrow as pa
import torch
from torch.nn.functional import logsigmoid

from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.decoders import BUILT_IN
from flink_gpu.compute.embeddings.sampling import Sampler

LOSSES = ("softmax", "margin", "logistic", "self_adversarial")
CASES = {
    f"{model}-{loss}": {"model": model, "loss": loss}
    for model, loss in itertools.product(list(BUILT_IN), LOSSES)
} | {
    "odd-width": {"model": "distmult", "dim": 7},
    "several-tiles": {"model": "complex", "dim": 300, "negatives": 1100, "chunks": 1, "batch_size": 3},
    "all-entities": {"model": "complex", "sampler": "all", "negatives": None, "chunks": 1},
    "one-negative": {"model": "distmult", "loss": "logistic", "negatives": 1, "uniform_fraction": 0.0},
}


def pairs(vectors):
    return torch.complex(vectors[..., 0::2], vectors[..., 1::2])


def score(model, h, r, t):
    match model:
        case "dot":
            return (h * t).sum(-1)
        case "distmult":
            return (h * r * t).sum(-1)
        case "complex":
            return (pairs(h) * pairs(r) * pairs(t).conj()).sum(-1).real
        case "transe":
            return -torch.linalg.vector_norm(h + r - t, dim=-1)
        case "rotate":
            return -torch.linalg.vector_norm(pairs(h) * torch.exp(1j * r) - pairs(t), dim=-1)


def query_loss(config, positive, negatives, weights):
    if config.loss == "softmax":
        return -(positive.exp() / (positive.exp() + (weights * negatives.exp()).sum())).log()
    shares = weights * ((config.temperature or 0) * negatives.detach()).exp()
    shares = shares / shares.sum()
    if config.loss == "margin":
        return (shares * (config.margin - positive + negatives).relu()).sum()
    return -logsigmoid(positive + config.margin) - (shares * logsigmoid(-negatives - config.margin)).sum()


def cubes(model, vectors):
    return (pairs(vectors) if model in ("complex", "rotate") else vectors).abs().pow(3).sum()


def expected_gradients(config, entities, relations, batch):
    """The loss without N3, and the gradients of both tables with it."""
    entities, relations = (table.cpu().double().requires_grad_() for table in (entities, relations))
    ids, relation_ids, weights, log_weights, _ = (part.cpu() for part in batch)
    (chunks, queries), model = relation_ids.shape, config.model
    sources, negatives = (part.view(chunks, -1) for part in ids.tensor_split([chunks * queries]))
    loss = penalty = 0
    for chunk, query in itertools.product(range(chunks), range(queries)):
        target = sources[chunk, (query + queries // 2) % queries]
        h, r, t = entities[sources[chunk, query]], relations[relation_ids[chunk, query]], entities[target]
        others = negatives[chunk] != target
        scores = score(model, h, r, entities[negatives[chunk, others]])
        term = query_loss(config, score(model, h, r, t), scores, log_weights[chunk, others].exp())
        if config.relation_loss:
            chances = score(model, h, relations, t).log_softmax(0)
            term = term - config.relation_loss * chances[relation_ids[chunk, query]]
        loss += weights[chunk, query] * term
        size = cubes(model, h) + cubes(model, t) + (0 if model == "rotate" else cubes(model, r))
        penalty += weights[chunk, query] * config.n3 * size
    return loss.item(), *torch.autograd.grad(loss + penalty, [entities, relations], materialize_grads=True)


def problem(settings, device="cpu"):
    """A configuration, two tables and a batch that has repeats, padding and targets among its negatives."""
    base = {"dim": 12, "negatives": 11, "chunks": 2, "batch_size": 6, "n3": 0.03, "gpu_precision": "fp32"}
    if settings.get("loss", "softmax") != "softmax":
        base["margin"] = 0.7
    if settings.get("loss") == "self_adversarial":
        base["temperature"] = 0.6
    entities, relations, edges = 1500 if settings.get("negatives") == 1100 else 9, 3, 5
    config = TrainingConfig(**base | settings).for_graph(entities, edges)
    generator = torch.Generator().manual_seed(3)
    triples = torch.randint(1 << 30, (edges, 3), generator=generator) % torch.tensor([9, relations, 9])
    triples[:, 2] = (triples[:, 0] + 1 + triples[:, 2] % 8) % 9
    weights = 0.5 + torch.rand(edges, generator=generator)
    *_, batch = Sampler(config, triples, weights, entities, relations).epoch(generator)
    shapes = (entities, config.dim), (2 * relations, BUILT_IN[config.model].relation_dim(config.dim))
    tables = [(config.dim**-0.2 * torch.randn(shape, generator=generator)).to(device) for shape in shapes]
    return config, *tables, type(batch)(*(part.to(device) for part in batch))


def assert_gradients(found, config, entities, relations, batch, tolerance=1e-4):
    """Compare a loss and per-row gradients with autograd's."""
    loss, *expected = expected_gradients(config, entities, relations, batch)
    assert abs(float(found[0]) - loss) <= tolerance * loss
    for rows, ids, gradient in zip(
        found[1:], (batch.entity_ids, batch.relation_ids_CQ), expected, strict=True
    ):
        summed = torch.zeros_like(gradient).index_add_(0, ids.flatten().cpu(), rows.cpu().double())
        assert (summed - gradient).norm() <= tolerance * gradient.norm()


def edge_table(rows, **columns):
    return pa.table(
        dict(zip(("head", "relation", "tail"), map(list, zip(*rows, strict=True)), strict=True)) | columns
    )


def families(count=6, size=6):
    """Train and test edges of a graph that every decoder can learn: cliques, each tied to a home."""
    members = [[f"f{family}m{member}" for member in range(size)] for family in range(count)]
    rows = [(a, "kin", b) for family in members for a, b in itertools.permutations(family, 2)]
    rows += [(member, "home", f"house{at}") for at, family in enumerate(members) for member in family]
    return edge_table([row for at, row in enumerate(rows) if at % 7]), edge_table(rows[::7])


def beta_swaps(partitions: int, capacity: int) -> int:
    """The paper's count of the partitions that BETA loads in an epoch, after the buffer's first filling."""
    outside = partitions - capacity
    if outside <= 0:
        return 0
    x = outside // (capacity - 1)
    return outside + (x + 1) * (2 * outside - x * (capacity - 1)) // 2
