"""A trained model, as the client sees it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import torch
from pyflink.table import Table, TableEnvironment

from flink_gpu.checks import check_columns, check_count, refuse_taken
from flink_gpu.compute.embeddings import export, jobs, judging, model_files, predicting, report
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.edges import EDGE_COLUMNS, NAME_COLUMNS, EdgeSource, pieces_of
from flink_gpu.compute.embeddings.evaluation import check_candidates
from flink_gpu.compute.embeddings.history import Epoch
from flink_gpu.compute.embeddings.mapped_model import StoredEmbeddings
from flink_gpu.compute.embeddings.metrics import Metrics, check_hits
from flink_gpu.compute.embeddings.model import Trained
from flink_gpu.compute.embeddings.predicting import Prediction
from flink_gpu.compute.embeddings.serving import BestAnswers, TripleScorer, asked_of, entity_rows
from flink_gpu.embeddings.inputs import check_edges, listed
from flink_gpu.embeddings.preprocessing import Graph
from flink_gpu.errors import UsageError
from flink_gpu.operators.bridge import Bridge
from flink_gpu.operators.flow import Placement, add_stage, bridge_of, schema_of_table
from flink_gpu.operators.gang import run_gang
from flink_gpu.operators.interchange import from_arrow
from flink_gpu.operators.mapping import flat_map_batches, map_batches, pickle_function
from flink_gpu.operators.persistence import blocks_of
from flink_gpu.operators.scalar import udf
from flink_gpu.runtime.discovery import find_gpus
from flink_gpu.runtime.dispatch import choose_device
from flink_gpu.runtime.options import check_device
from flink_gpu.runtime.types import parse_type
from flink_gpu.storage.paths import AnyPath, Location, locate
from flink_gpu.storage.table_rows import StoredRows
from flink_gpu.worker.plan import Stage

Edges: TypeAlias = Table | EdgeSource


class Model:
    """Entity and relation vectors. `train` and `load` make one. Those of a large model stay in its folder.

    Methods that take edges accept Flink tables, or PyArrow tables, which need no JVM.
    """

    def __init__(self, embeddings: Trained) -> None:
        self._embeddings = embeddings

    def __repr__(self) -> str:
        entities, relations = self._embeddings.entity_count, len(self._embeddings.relation_names)
        sizes = f"dim {self.config.dim}, {entities:,} entities, {relations:,} relations"
        return f"<{self.config.model} model: {sizes}>"

    @property
    def config(self) -> TrainingConfig:
        """The settings of training, with the ones that it chose filled in."""
        return self._embeddings.config

    @property
    def history(self) -> tuple[Epoch, ...]:
        return self._embeddings.history

    @property
    def run(self) -> dict[str, Any]:
        """How training ran: its `device`, `placement`, `step_path`, `kept_epoch` and more."""
        return dict(self._embeddings.run)

    @property
    def decoder(self) -> torch.nn.Module | None:
        """The trained copy of the user's own decoder, if the model has one."""
        return self._embeddings.module

    @property
    def stays_in_its_folder(self) -> bool:
        """Whether the model is too large for memory, and so needs its folder for as long as it is used."""
        return isinstance(self._embeddings, StoredEmbeddings)

    def evaluate(
        self,
        test: Edges | Graph,
        known: Sequence[Edges] = (),
        *,
        candidates: int | None = None,
        seed: int = 0,
        hits: Sequence[int] = (),
        device: str | None = None,
    ) -> Metrics:
        """Rank the head and the tail of each test edge among all entities. Ties take their mean rank.

        Args:
            test: Edges, or a preprocessed graph, whose test edges are then filtered by all its others.
            known: Other true edges, usually the training and validation tables. Like the other test
                edges, they do not count against a rank.
            candidates: Rank among a sample of this many entities, for huge graphs.
            seed: Seeds that sample.
            hits: Further k, beside 1, 3 and 10, for the share of ranks of at most k.
        """
        check_candidates(candidates, seed)
        _ = self._embeddings.decoder
        known = listed(known)
        options: dict[str, Any] = {"candidates": candidates, "seed": seed, "hits": check_hits(hits)}
        if not _is_local(test):
            return self._evaluate_in_job(test, known, device, **options)
        here = self._embeddings.to(_client_device(device or "auto"))
        with ExitStack() as stack:
            sources = [_source(edges, stack) for edges in known]
            return judging.evaluate(here, test, sources, **options)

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
        with ExitStack() as stack:
            sources = [_source(edges, stack) for edges in listed(known)]
            return predicting.predict(here, head, relation, tail, k, sources)

    def top_k(
        self, queries: Any, k: int = 10, *, known: Sequence[Edges] = (), device: str | None = None
    ) -> Any:
        """A row for each query's `k` best answers: its columns, the missing part, `score` and `answer_rank`.

        Rank 1 is the best. A query with a NULL or unknown name keeps one row, with NULLs.

        Args:
            queries: Two of the columns `head`, `relation` and `tail`; with one relation, one end is enough.
                A Table or a DataStream, for which this is lazy and may be unbounded, or a PyArrow table.
            known: Edges, which are read now. Answers that complete one of them are left out.
        """
        model, k, _ = self._embeddings, check_count(k, "k"), self._embeddings.decoder
        is_local = isinstance(queries, pa.Table)
        present = queries.column_names if is_local else list(schema_of_table(queries))
        given, asked = asked_of(model, present)
        kinds = {name: EDGE_COLUMNS[name] for name in given}
        check_columns(queries.schema if is_local else schema_of_table(queries), "queries", kinds)
        outputs = {NAME_COLUMNS[asked]: "STRING", "score": "FLOAT", "answer_rank": "INT"}
        refuse_taken(present, outputs, "queries", "top_k")
        with ExitStack() as stack:
            others = predicting.known_edges(model, [_source(edges, stack) for edges in listed(known)], asked)
        if is_local:
            here = _client_device("cpu" if device in (None, "auto") else device)
            parents, *found = BestAnswers(model, given, others, k, here)(*(queries[name] for name in given))
            return pa.table([*queries.take(parents).columns, *found], [*present, *outputs])
        stage = Stage(
            name="top_k",
            inputs=given,
            outputs={name: parse_type(text) for name, text in outputs.items()},
            shape="expand",
            library="arrow",
            function=BestAnswers,
            constants={"columns": given, "k": k},
            pickled=pickle_function("top_k", (None, {"model": model, "known": others})),
            trusted=True,
        )
        return add_stage(queries, stage, Placement(device))

    def score(self, edges: Table, *, output: str = "score", device: str | None = None) -> Table:
        """The table's columns plus each edge's score, which is NaN where a name is unknown. Lazy."""
        check_edges(edges, "edges")
        inputs = [name for name in NAME_COLUMNS if name in schema_of_table(edges)]
        if "relation" not in inputs:
            self._embeddings.only_relation()
        return map_batches(
            edges, TripleScorer, inputs=inputs, outputs={output: "FLOAT"}, **self._serving(device)
        )

    def udf(self, *, device: str | None = None) -> Any:
        """The score as a SQL function of head, relation and tail. It is NULL where a name is unknown."""
        return udf("FLOAT", **self._serving(device))(TripleScorer)

    def entities(self, t_env: TableEnvironment) -> Table:
        """A table of `id STRING` and `vector ARRAY<FLOAT>`. Workers read a large model's from its folder."""
        model = self._embeddings
        if not isinstance(model, StoredEmbeddings):
            ((names, vectors),) = model.shards()
            return from_arrow(t_env, export.vector_table(names, vectors.numpy()))
        return flat_map_batches(
            from_arrow(t_env, pa.table({"shard": np.arange(len(model.sizes))})),
            entity_rows,
            inputs=["shard"],
            outputs={"id": "STRING", "vector": "ARRAY<FLOAT>"},
            constants={"model": model},
            library="arrow",
            isolated=False,
        )

    def to_numpy(self) -> tuple[list[str], np.ndarray]:
        """The entities' names, and a copy of their vectors as a float32 matrix."""
        names: list[str] = []
        matrix = np.empty((self._embeddings.entity_count, self.config.dim), np.float32)
        for shard_names, vectors in self._embeddings.shards():
            matrix[len(names) : len(names) + len(vectors)] = vectors.numpy()
            names += shard_names.to_pylist()
        return names, matrix

    def save(self, folder: Location) -> None:
        """Store the model for `load`, atomically replacing a model that is there."""
        model_files.save(self._embeddings, locate(folder, "folder"))

    def export(self, folder: Location, format: str = "parquet") -> list[AnyPath]:
        """Write the vectors as "parquet", "npy", "tsv" or "projector" files, and return their paths."""
        return export.export(self._embeddings, locate(folder, "folder"), format)

    def report(self, path: Location, test: Metrics | None = None) -> None:
        """Write an HTML page with the loss and MRR curves, a map of the entities and the `test` results."""
        report.write_report(self._embeddings, locate(path, "path"), test)

    def _evaluate_in_job(
        self, test: Table | Graph, known: list[Edges], device: str | None, **keywords: Any
    ) -> Metrics:
        graph = test if isinstance(test, Graph) else None
        bridge, inputs = (bridge_of(test), {"test": test}) if graph is None else (Bridge.of(graph.t_env), {})
        if graph is not None and not (graph.edges["test"] or graph.unseen["test"]):
            raise UsageError(f"{graph.folder} has no test edges. Preprocess with test= or split=.")
        for index, edges in enumerate(known):
            inputs[f"known[{index}]"] = (
                from_arrow(bridge.t_env, pa.concat_tables(pieces_of(edges))) if _is_local(edges) else edges
            )
        for name, table in inputs.items():
            check_edges(table, name)
        body = partial(
            jobs.evaluate, model=self._embeddings, graph=graph.folder if graph else None, **keywords
        )
        (metrics,) = run_gang(
            body,
            name="embeddings.evaluate",
            inputs=inputs,
            level="disk",
            t_env=bridge.t_env,
            workers=1,
            device=device,
            clears_card=True,
        ).values
        return dataclasses.replace(metrics, unseen=metrics.unseen + (graph.unseen["test"] if graph else 0))

    def _serving(self, device: str | None) -> dict[str, Any]:
        _ = self._embeddings.decoder
        return {"constants": {"folder": self._embeddings}, "library": "torch", "device": device, "keep": True}


def _is_local(edges: object) -> bool:
    return isinstance(edges, pa.Table) or callable(edges)


def _source(edges: Edges, stack: ExitStack) -> EdgeSource:
    """Edges that this process can read until `stack` closes."""
    if _is_local(edges):
        return edges
    check_edges(edges, "known")
    return partial(jobs.read_pieces, StoredRows(stack.enter_context(blocks_of(edges, "disk", "known"))))


def _client_device(request: Any) -> torch.device:
    return choose_device(check_device(request), lambda: find_gpus(os.environ)).device.torch
