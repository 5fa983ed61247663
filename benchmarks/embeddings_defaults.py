"""The N3 weight that trials choose beside the best of a grid, and undirected graphs beside Adamic-Adar.

    python -m benchmarks.embeddings_defaults [--device cuda] [--quick]

It needs umls, fb15k-237, cora and snap under FLINK_GPU_DATA. The trainer is called without Flink, so that a
job's start does not hide what the trials cost.
"""

from __future__ import annotations

import time
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse
import torch

from benchmarks.embeddings_support import Splits, read_splits
from benchmarks.figures import Report, data_folder, parser
from flink_gpu.compute.embeddings import trainer
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.edges import EncodedGraph, encode_edges
from flink_gpu.compute.embeddings.splitting import split_edges
from flink_gpu.formats.edges import scan_edges

SMALL_GRID = (0.001, 0.003, 0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2)
GRAPHS = [
    ("umls", 1.0, SMALL_GRID),
    ("umls", 0.5, SMALL_GRID),
    ("umls", 0.2, SMALL_GRID),
    ("cora", 1.0, SMALL_GRID),
    ("as20graph", 1.0, SMALL_GRID),
    ("fb15k-237", 0.1, (0.1, 0.15, 0.2)),
    ("fb15k-237", 0.3, (0.07, 0.1, 0.15)),
    ("fb15k-237", 1.0, (0.03, 0.07)),
]
_EDGE_LISTS = {"cora": ("cora", "edges.tsv"), "as20graph": ("snap", "as20graph.txt")}


def splits_of(name: str, share: float = 1.0) -> Splits:
    """An edge list has each pair once, and no loops. Training edges that a `share` leaves out stay known."""
    if name in _EDGE_LISTS:
        edges = scan_edges(data_folder(_EDGE_LISTS[name][0]) / _EDGE_LISTS[name][1]).to_arrow()
        is_upward = pc.less(*(edges[end].cast(pa.int64()) for end in ("head", "tail")))
        return Splits(*split_edges(edges.filter(is_upward), (0.85, 0.05, 0.1)))
    whole = read_splits(name)
    is_kept = np.random.default_rng(0).random(len(whole.train)) < share
    known = pa.concat_tables([whole.valid, whole.train.filter(~is_kept)])
    return Splits(whole.train.filter(is_kept), known, whole.test)


def trained(splits: Splits, device: torch.device, **settings: Any) -> tuple[float, float, TrainingConfig]:
    """The test MRR, the seconds of training, and its settings."""
    started = time.perf_counter()
    model = trainer.train(splits.train, TrainingConfig(**settings), device)
    seconds = time.perf_counter() - started
    return splits.test_mrr(model, device), seconds, model.config


def adamic_adar(splits: Splits) -> float:
    """Its filtered MRR, with ties at their mean rank."""
    graph = EncodedGraph.from_arrow(splits.train)

    def matrix(edges: pa.Table) -> scipy.sparse.csr_array:
        heads, _, tails = encode_edges(edges, graph.entities, graph.relations)[0].numpy().T
        upward = scipy.sparse.csr_array(
            (np.ones(len(heads)), (heads, tails)), shape=(len(graph.entities),) * 2
        )
        return upward + upward.T

    links, (sources, targets) = matrix(splits.train), matrix(splits.test).nonzero()
    scores = (links[sources] * (1 / np.log(links.sum(1).clip(2))) @ links).toarray()
    own = scores[np.arange(len(sources)), targets][:, None]
    scores[(links + matrix(splits.valid) + matrix(splits.test))[sources].nonzero()] = -1
    scores[np.arange(len(sources)), sources] = -1
    is_tied = np.isclose(scores, own)
    return float(np.mean(1 / (1 + ((scores > own) & ~is_tied).sum(1) + is_tied.sum(1) / 2)))


def main() -> None:
    options = parser(__doc__).parse_args()
    device, slowest = torch.device(options.device), 0.0
    trained(splits_of("umls"), device)
    with Report("embeddings_defaults", options) as report:
        for name, share, grid in GRAPHS[:1] if options.quick else GRAPHS:
            splits = splits_of(name, share)
            mrr, seconds, config = trained(splits, device)
            others = {n3: trained(splits, device, n3=n3) for n3 in grid}
            best = max(others, key=lambda n3: others[n3][0])
            slowest = max(slowest, seconds / float(np.median([each[1] for each in others.values()])))
            title = f"Test MRR, {name}" + f", {share:.0%} of the edges" * (share < 1)
            baseline, met = f"{others[best][0]:.3f}, at {best}", mrr >= others[best][0] - 0.01
            report.add(title, f"{mrr:.3f}, at {config.n3}", baseline, target="within 0.01", met=met)
        report.add(
            "Time with trials over time without, at most", f"{slowest:.2f}", target="1.5", met=slowest <= 1.5
        )
        for name in _EDGE_LISTS:
            splits = splits_of(name)
            mrr, rival = trained(splits, device, directed=False)[0], adamic_adar(splits)
            title = f"Test MRR, {name}, `directed=False`"
            report.add(title, f"{mrr:.3f}", f"{rival:.3f}, Adamic-Adar", target="above it", met=mrr > rival)


if __name__ == "__main__":
    main()
