"""`two_tower`: vectors for users and items, learnt from clicks alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pyflink.table import Table
from pyflink.table.expressions import col

from flink_gpu.checks import check_count, check_text, refuse_taken
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.compute.recommend.learning import Learning
from flink_gpu.compute.recommend.pairs import Pairs
from flink_gpu.compute.recommend.retrieval import BestItems, SeenPairs
from flink_gpu.compute.recommend.specs import Bucketed, Categorical, Dense, History
from flink_gpu.errors import DataError
from flink_gpu.operators.algorithms import narrowed, too_small_for_a_gpu
from flink_gpu.operators.flow import (
    Placement,
    TableOrStream,
    add_stage,
    bridge_of,
    manifest_of,
    schema_of_table,
)
from flink_gpu.operators.mapping import pickle_function
from flink_gpu.operators.persistence import blocks_of, persist
from flink_gpu.operators.progress import LogRecord, ProgressDisplay
from flink_gpu.operators.training_calls import TrainingCall
from flink_gpu.recommend.inputs import columns_of
from flink_gpu.recommend.model import TrainedNetwork
from flink_gpu.recommend.training import run_learning
from flink_gpu.runtime.types import parse_type
from flink_gpu.storage.paths import Location
from flink_gpu.storage.table_rows import StoredRows
from flink_gpu.worker.plan import Stage

Side = str | Sequence[str | Dense | Bucketed | Categorical | History]


class TwoTowerModel(TrainedNetwork):
    """What `two_tower` returns. A pair's score is the dot product of its two unit vectors."""

    def user_vectors(
        self, users: TableOrStream, *, output: str = "vector", device: str | None = None
    ) -> TableOrStream:
        """The table's columns, plus the vector that the user's features give. Lazy."""
        return self._applied(users, self._pairs.user, {output: "ARRAY<FLOAT>"}, device, side=0)

    def item_vectors(
        self, items: TableOrStream, *, output: str = "vector", device: str | None = None
    ) -> TableOrStream:
        """Likewise. Persisted, they are a corpus for `gpu.linalg.knn`."""
        return self._applied(items, self._pairs.item, {output: "ARRAY<FLOAT>"}, device, side=1)

    def predict(
        self, table: TableOrStream, *, output: str = "score", device: str | None = None
    ) -> TableOrStream:
        """The table's columns, plus the score of each row's user and item. Lazy."""
        return self._applied(table, self.features.columns, {check_text(output, "output"): "FLOAT"}, device)

    def recommend(
        self,
        users: TableOrStream,
        items: Table,
        k: int = 10,
        *,
        exclude: Table | None = None,
        device: str | None = None,
    ) -> TableOrStream:
        """A row for each user's `k` best items: the user's columns, the item, `score` and `item_rank`.

        Args:
            users: The user's features. This is lazy, so they may be unbounded or a DataStream.
            items: The features of each item that may be recommended. They are encoded and persisted now.
            exclude: The user's and the item's id of each pair to leave out. It is read now.
        """
        pairs, specs, k = self._pairs, self.features.specs, check_count(k, "k")
        ids, placement = [pairs.user[0], pairs.item[0]], Placement(device)
        specs.check_columns(columns_of(users), pairs.user)
        bridge_of(items)
        specs.check_columns(columns_of(items), pairs.item)
        id_type = schema_of_table(items)[ids[1]].text.removesuffix(" NOT NULL")
        outputs = {ids[1]: id_type, "score": "FLOAT", "item_rank": "INT"}
        refuse_taken(schema_of_table(users), outputs, "users", "recommend")
        seen = SeenPairs()
        if exclude is not None:
            specs.check_columns(columns_of(exclude), ids)
            with blocks_of(narrowed(exclude, ids), "disk", "exclude") as manifest:
                seen = SeenPairs(StoredRows(manifest).arrow(ids))
        encoded = self.item_vectors(items, output="_vector", device=device)
        encoded = encoded.filter(col(ids[1]).is_not_null)
        corpus = persist(encoded.select(col(ids[1]).alias("id"), col("_vector").alias("vector")))
        stored = manifest_of(corpus)
        assert stored is not None
        _refuse_repeats(StoredRows(stored), ids[1])
        stage = Stage(
            name="recommend",
            inputs=pairs.user,
            outputs={name: parse_type(text) for name, text in outputs.items()},
            shape="expand",
            library="arrow",
            function=BestItems,
            constants={"columns": pairs.user, "k": k},
            pickled=pickle_function("recommend", (None, {"model": self._stored.bundle, "seen": seen})),
            tables={"items": stored.reference},
            trusted=True,
        )
        return add_stage(users, stage, Placement(placement.device, stay_on_cpu=too_small_for_a_gpu([corpus])))

    @property
    def _pairs(self) -> Pairs:
        pairs = self.features.objective
        assert isinstance(pairs, Pairs)
        return pairs


def two_tower(
    clicks: Table,
    *,
    user: Side = (),
    item: Side = (),
    validation: Table | None = None,
    output: Location | None = None,
    resume: bool = False,
    warm_start: Location | None = None,
    workers: int | None = None,
    device: str | None = None,
    restarts: int | None = None,
    progress: bool | None = None,
    on_log: Callable[[LogRecord], None] | None = None,
    **settings: Any,
) -> TwoTowerModel:
    """Learn vectors that are close where a user chose an item, now.

    Args:
        clicks: A row for each time that a user chose an item. The other rows of a batch give the negatives.
        user, item: Each tower's features, with the column of its ids first. A name is a dense feature
            where its column holds floats, and otherwise a categorical one.
        validation: Rows that are scored after each epoch. The epoch of the lowest loss is kept.
        output: A folder or URI for the model, checkpoints and TensorBoard files. TaskManagers must see it.
        resume: Go on from any checkpoint in `output`, on the same rows.
        warm_start: A model's folder to start from. Its vocabularies grow by the table's new values.
        restarts: How often all ranks start again after a failure. Unset, Flink's restart strategy decides.
        settings: Fields of `TowerConfig`, such as `dim`, `epochs` and `temperature`.
    """
    bridge_of(clicks)
    request = TrainingRequest.checked(output, resume, restarts, warm_start)
    call = TrainingCall(request, ProgressDisplay(progress, on_log), workers, device)
    learning = Learning.of_pairs(columns_of(clicks), request, user, item, **settings)
    return TwoTowerModel(
        run_learning("recommend.two_tower", call, learning, clicks, validation), None, request.output
    )


def _refuse_repeats(items: StoredRows, column: str) -> None:
    if len(items.to_arrow(["id"])["id"].unique()) < items.total_rows:
        raise DataError(
            f"items has several rows with the same {column!r}. Keep one for each, as with distinct()."
        )
