"""Embedding training on the CPU, beside PyTorch-BigGraph and PyKEEN, on FB15k-237 with ComplEx.

    python -m benchmarks.embeddings_cpu

Ours is the whole call through Flink, on a persisted table of names. PyTorch-BigGraph's is its `train`, on
edges that it has converted before. PyKEEN's is its training steps. One evaluator judges every model.
PyTorch-BigGraph runs one Hogwild worker a core, in both of its ways to get 1,000 negatives
with large chunks, and the faster is the baseline. PyKEEN runs its 1-N loop with our recipe: inverse
relations, cross-entropy, Adagrad 0.1 and a small start.
"""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import flink_gpu as gpu
from benchmarks.clock import medians
from benchmarks.embeddings_support import Splits, read_splits
from benchmarks.figures import Report, parser
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.edges import Vocabulary
from flink_gpu.compute.embeddings.model import Embeddings

CPU = torch.device("cpu")
CORES = len(os.sched_getaffinity(0))
TARGET_MRR = 0.25
PYKEEN_CHECKS = 8
RUNS = 3


def as_embeddings(entities: list[str], relations: list[str], *tables: torch.Tensor) -> Embeddings:
    """Wrap a baseline's complex entity and relation tables for our evaluator."""
    entities_ED, relations_RD = (torch.view_as_real(table.detach()).flatten(1).clone() for table in tables)
    return Embeddings(
        config=TrainingConfig(dim=entities_ED.shape[1]),
        entity_names=Vocabulary(entities),
        relation_names=Vocabulary(relations),
        entities_ED=entities_ED,
        relations_RD=relations_RD,
    )


def biggraph_runs(splits: Splits, dim: int, negatives: int) -> Iterator[tuple[str, float, Embeddings]]:
    """Yield a label, the median seconds of a run of one epoch, and the model after it."""
    from torchbiggraph.checkpoint_manager import CheckpointManager
    from torchbiggraph.config import parse_config
    from torchbiggraph.converters.import_from_tsv import convert_input_data
    from torchbiggraph.train import train

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = zip(*splits.train.to_pydict().values(), strict=True)
        lines = ["\t".join(row) + "\n" for row in rows]
        (edges := folder / "train.tsv").write_text("".join(lines))
        for in_batch in (0, negatives // 2):
            config = parse_config(
                {
                    "entity_path": name,
                    "edge_paths": [f"{name}/train"],
                    "checkpoint_path": f"{name}/model-{in_batch}",
                    "entities": {"all": {"num_partitions": 1}},
                    "relations": [
                        {"name": "all", "lhs": "all", "rhs": "all", "operator": "complex_diagonal"}
                    ],
                    "dynamic_relations": True,
                    "dimension": dim,
                    "global_emb": False,
                    "comparator": "dot",
                    "loss_fn": "softmax",
                    "lr": 0.1,
                    "num_batch_negs": in_batch,
                    "num_uniform_negs": negatives - in_batch,
                    "eval_fraction": 0,
                    "hogwild_delay": 0,
                    "workers": CORES,
                }
            )
            with contextlib.redirect_stdout(io.StringIO()):
                places = config.entities, config.relations, name, config.edge_paths, [edges]
                convert_input_data(*places, lhs_col=0, rel_col=1, rhs_col=2, dynamic_relations=True)

            def from_the_start(config: Any = config) -> None:
                shutil.rmtree(config.checkpoint_path, ignore_errors=True)
                train(config)

            [(seconds, _)] = medians(from_the_start, runs=RUNS)
            stored = CheckpointManager(config.checkpoint_path)
            operators = stored.read_model()[0]
            relations = [
                torch.complex(operators[f"{side}_operators.0.real"], operators[f"{side}_operators.0.imag"])
                for side in ("lhs", "rhs")
            ]
            model = as_embeddings(
                json.loads((folder / "entity_names_all_0.json").read_text()),
                json.loads((folder / "dynamic_rel_names.json").read_text()),
                torch.complex(*stored.read("all", 0)[0].chunk(2, dim=1)),
                torch.cat(relations),
            )
            yield f"{in_batch} in-batch negatives", seconds, model


class Stop(Exception):
    pass


def pykeen_curve(splits: Splits, dim: int, limit: float) -> list[tuple[float, float]]:
    """Seconds of training and validation MRR, at even steps up to the target or `limit` seconds."""
    from pykeen.models import ComplEx
    from pykeen.training import LCWATrainingLoop
    from pykeen.training.callbacks import TrainingCallback
    from pykeen.triples import TriplesFactory

    labels = np.stack([column.to_numpy() for column in splits.train.columns], axis=1).astype(str)
    triples = TriplesFactory.from_labeled_triples(labels, create_inverse_triples=True)
    model = ComplEx(
        triples_factory=triples, embedding_dim=dim // 2, loss="crossentropy", regularizer=None, random_seed=0
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=1e-3)
    names = [sorted(ids, key=ids.get) for ids in (triples.entity_to_id, triples.relation_to_id)]
    curve: list[tuple[float, float]] = []

    class Watch(TrainingCallback):
        seconds, since = 0.0, None

        def post_batch(self, epoch: int, batch: Any, **_: Any) -> None:
            self.seconds += time.perf_counter() - (self.since or time.perf_counter())
            if self.seconds >= (len(curve) + 1) * limit / PYKEEN_CHECKS:
                entities, relations = model.entity_representations[0](), model.relation_representations[0]()
                # PyKEEN puts each inverse relation right after its relation.
                judged = as_embeddings(*names, entities, torch.cat([relations[0::2], relations[1::2]]))
                curve.append((self.seconds, splits.validation_mrr(judged)))
                if curve[-1][1] >= TARGET_MRR or self.seconds >= limit:
                    raise Stop
            self.since = time.perf_counter()

    loop = LCWATrainingLoop(
        model=model,
        triples_factory=triples,
        optimizer=torch.optim.Adagrad(model.parameters(), lr=0.1),
        automatic_memory_optimization=False,
    )
    with contextlib.suppress(Stop):
        loop.train(
            triples,
            1000,
            batch_size=512,
            continue_training=True,
            callbacks=Watch(),
            use_tqdm=False,
            pin_memory=False,
        )
    return curve


def seconds_to_target(splits: Splits, train: Callable[..., Any]) -> float | None:
    """The time of the shortest call, in whole epochs, that reaches the target."""
    for epochs in range(1, 5):
        [(seconds, model)] = medians(partial(train, preset="fast", epochs=epochs), runs=RUNS)
        if splits.validation_mrr(model._embeddings) >= TARGET_MRR:
            return seconds
    return None


def main() -> None:
    arguments = parser(__doc__, "cpu")
    arguments.add_argument("--pykeen-seconds", type=float, default=60, help="when to give up on PyKEEN")
    options = arguments.parse_args()
    os.environ["PYTHONWARNINGS"] = "ignore"  # PyTorch-BigGraph's workers use deprecated torch calls.
    splits = read_splits("umls" if options.quick else "fb15k-237")
    device, dim, negatives = torch.device(options.device), 200, 100 if options.quick else 1000

    table = gpu.from_arrow(gpu.environment(1), splits.train)
    train = partial(gpu.embeddings.train, table, device=options.device, progress=False)
    [(seconds, model)] = medians(
        partial(train, dim=dim, negatives=negatives, batch_size=1000, epochs=1), runs=RUNS
    )
    mrr = splits.test_mrr(model._embeddings, device)
    fast, soon = TrainingConfig.create("fast"), seconds_to_target(splits, train)

    curve = pykeen_curve(splits, fast.dim, 1 if options.quick else options.pykeen_seconds)
    print("PyKEEN:", ", ".join(f"{value:.3f} at {at:.1f} s" for at, value in curve))
    # Its last look below the target bounds its time from below.
    at_least = max((at for at, value in curve if value < TARGET_MRR), default=0.0)

    runs = [
        (label, taken, splits.test_mrr(rival, CPU))
        for label, taken, rival in biggraph_runs(splits, dim, negatives)
    ]
    edges = len(splits.train)
    for label, taken, value in runs:
        print(f"PyTorch-BigGraph, {label}: {edges / taken:,.0f} edges/s, test MRR {value:.3f}")
    rival_seconds, rival_mrr = min(run[1] for run in runs), max(run[2] for run in runs)
    with Report("embeddings_cpu", options) as report:
        name = f"Training, dim {dim}, {negatives:,} negatives"
        report.rate(name, edges / seconds, "edges/s", "PyTorch-BigGraph", edges / rival_seconds, 1.5)
        theirs = f"{rival_mrr:.3f}, PyTorch-BigGraph"
        report.add("Test MRR after that epoch", f"{mrr:.3f}", theirs, target="no lower", met=mrr >= rival_mrr)
        name = f"Time to validation MRR {TARGET_MRR}, dim {fast.dim}"
        report.seconds(name, soon or math.inf, "PyKEEN, still below it", at_least, 10)


if __name__ == "__main__":
    main()
