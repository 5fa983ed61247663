"""A trained model, as the client sees it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import cloudpickle
import numpy as np
import pyarrow as pa
import torch

from flink_gpu.compute.embeddings import export, ranks, report, storage
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.evaluation import Metrics, check_candidates
from flink_gpu.compute.embeddings.model import Embeddings, Epoch, Prediction
from flink_gpu.compute.embeddings.serving import TripleScorer
from flink_gpu.embeddings.arguments import PathLike, allows_cpu, check_edges, listed, local_path
from flink_gpu.runtime.discovery import find_gpus
from flink_gpu.runtime.dispatch import choose_device
from flink_gpu.runtime.options import check_device

if TYPE_CHECKING:
    from pyflink.table import Table, TableEnvironment

    Edges: TypeAlias = Table | pa.Table


class Model:
    """Entity and relation vectors, held in the client's memory. `train` and `load` make one.

    Methods that take edges accept Flink tables, or PyArrow tables, which need no JVM.
    """

    def __init__(self, embeddings: Embeddings) -> None:
        self._embeddings = embeddings

    def __repr__(self) -> str:
        entities, relations = len(self._embeddings.entity_names), len(self._embeddings.relation_names)
        sizes = f"dim {self.config.dim}, {entities:,} entities, {relations:,} relations"
        return f"<{self.config.model} model: {sizes}>"

    @property
    def config(self) -> TrainingConfig:
        """The settings of training, with the ones that it chose filled in."""
        return self._embeddings.config

    @property
    def history(self) -> tuple[Epoch, ...]:
        return self._embeddings.history

    def evaluate(
        self,
        test: Edges,
        known: Sequence[Edges] = (),
        *,
        candidates: int | None = None,
        seed: int = 0,
        device: str | None = None,
    ) -> Metrics:
        """Rank the head and the tail of each test edge among all entities. Ties take their mean rank.

        Args:
            known: Other true edges, usually the training and validation tables. Like the other test
                edges, they do not count against a rank.
            candidates: Rank among a sample of this many entities, drawn with `seed`, for huge graphs.
        """
        check_candidates(candidates, seed)
        _ = self._embeddings.decoder
        known = listed(known)
        if isinstance(test, pa.Table):
            here = self._embeddings.to(_client_device(device or "auto"))
            return here.evaluate(test, map(_as_arrow, known), candidates=candidates, seed=seed)

        from flink_gpu.operators.flow import bridge_of
        from flink_gpu.operators.gang import run_gang
        from flink_gpu.operators.interchange import from_arrow
        from flink_gpu.operators.persistence import discard

        bridge, inputs = bridge_of(test), {"test": test}
        for index, edges in enumerate(known):
            inputs[f"known[{index}]"] = (
                from_arrow(bridge.t_env, edges) if isinstance(edges, pa.Table) else edges
            )
        for name, table in inputs.items():
            check_edges(table, name)
        # Vectors are too large to travel inside a job's graph.
        store = bridge.store()
        lease = store.begin()
        try:
            store.folder(lease.generation).write(ranks.SHIPPED_MODEL, cloudpickle.dumps(self._embeddings))
            body = partial(
                ranks.evaluate,
                root=store.root,
                generation=lease.generation,
                candidates=candidates,
                seed=seed,
                may_use_cpu=allows_cpu(test, device),
            )
            return run_gang(body, name="embeddings.evaluate", inputs=inputs, workers=1, device=device).values[
                0
            ]
        finally:
            discard(store, lease)

    def predict(
        self,
        head: str | None = None,
        relation: str | None = None,
        tail: str | None = None,
        *,
        k: int = 10,
        known: Sequence[Edges] = (),
        device: str | None = None,
    ) -> list[Prediction]:
        """Given two of head, relation and tail, return the `k` best `(id, score)` for the third.

        A model with one relation needs no `relation`. Answers that complete a `known` edge are left out.
        This runs on the client, and on its CPU unless `device` names a GPU.
        """
        here = self._embeddings.to(_client_device("cpu" if device in (None, "auto") else device))
        return here.predict(head, relation, tail, k, map(_as_arrow, listed(known)))

    def score(self, edges: Table, *, output: str = "score", device: str | None = None) -> Table:
        """The table's columns plus each edge's score, which is NaN where a name is unknown. Lazy."""
        from flink_gpu.operators.flow import schema_of_table
        from flink_gpu.operators.mapping import map_batches

        check_edges(edges, "edges")
        inputs = [name for name in ("head", "relation", "tail") if name in schema_of_table(edges)]
        if "relation" not in inputs:
            self._embeddings.only_relation()
        return map_batches(
            edges, TripleScorer, inputs=inputs, outputs={output: "FLOAT"}, **self._serving(device)
        )

    def udf(self, *, device: str | None = None) -> Any:
        """The score as a SQL function of head, relation and tail. It is NULL where a name is unknown."""
        from flink_gpu.operators.scalar import udf

        return udf("FLOAT", **self._serving(device))(TripleScorer)

    def entities(self, t_env: TableEnvironment) -> Table:
        """A table of `id STRING` and `vector ARRAY<FLOAT>`."""
        from flink_gpu.operators.interchange import from_arrow

        model = self._embeddings
        return from_arrow(t_env, export.vector_table(model.entity_names.names, model.entities_ED.numpy()))

    def to_numpy(self) -> tuple[list[str], np.ndarray]:
        """The entities' names, and a copy of their vectors as a float32 matrix."""
        return self._embeddings.entity_names.names.to_pylist(), self._embeddings.entities_ED.numpy().copy()

    def save(self, folder: PathLike) -> None:
        """Store the model for `load`, atomically replacing a model that is there."""
        storage.save(self._embeddings, local_path(folder, "folder"))

    def export(self, folder: PathLike, format: str = "parquet") -> list[Path]:
        """Write the vectors as "parquet", "npy", "tsv" or "projector" files, and return their paths."""
        return export.export(self._embeddings, local_path(folder, "folder"), format)

    def report(self, path: PathLike, test: Metrics | None = None) -> None:
        """Write an HTML page with the loss and MRR curves, a map of the entities and the `test` metrics."""
        report.write_report(self._embeddings, local_path(path, "path"), test)

    def _serving(self, device: str | None) -> dict[str, Any]:
        _ = self._embeddings.decoder
        return {"constants": {"folder": self._embeddings}, "library": "torch", "device": device}


def load(folder: PathLike, *, decoder: torch.nn.Module | None = None) -> Model:
    """Load a model, checking every file's checksum. No code is stored, and none is run.

    A model that was trained with a torch module needs an instance of it as `decoder` to give scores.
    """
    return Model(storage.load(local_path(folder, "folder"), decoder))


def _as_arrow(edges: Edges) -> pa.Table:
    if isinstance(edges, pa.Table):
        return edges
    from flink_gpu.operators.interchange import to_arrow

    return to_arrow(edges)


def _client_device(request: Any) -> torch.device:
    return choose_device(check_device(request), lambda: find_gpus(os.environ)).device.torch
