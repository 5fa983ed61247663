"""Matrix factorisation by alternating least squares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from pyflink.datastream import DataStream
from pyflink.table import Table, TableEnvironment

from flink_gpu.checks import check_count, check_text, holds_strings, id_list, require_columns
from flink_gpu.compute import bundles
from flink_gpu.compute.recommend import als_files, tasks
from flink_gpu.errors import UsageError
from flink_gpu.operators import algorithms
from flink_gpu.operators.environment import environment
from flink_gpu.operators.flow import (
    Placement,
    TableOrStream,
    add_stage,
    bridge_behind,
    manifest_of,
    schema_of_table,
)
from flink_gpu.operators.interchange import from_arrow, to_arrow
from flink_gpu.runtime.types import parse_type
from flink_gpu.storage.paths import Location, locate
from flink_gpu.worker.plan import Stage


class ALSModel:
    """A pair's score is `mean`, plus both biases, plus the dot product of both vectors.

    An implicit model's mean and biases are 0.
    """

    def __init__(
        self,
        tables: Mapping[str, Table | pa.Table],
        mean: float,
        user_column: str,
        item_column: str,
        t_env: TableEnvironment | None = None,
    ) -> None:
        self.mean, self.user_column, self.item_column = mean, user_column, item_column
        self._tables, self._t_env = dict(tables), t_env

    def __repr__(self) -> str:
        return f"ALSModel(mean={self.mean!r}, user={self.user_column!r}, item={self.item_column!r})"

    @property
    def users(self) -> Table:
        """A persisted table of `id`, `vector` and `bias`."""
        return self._table("users")

    @property
    def items(self) -> Table:
        """Likewise. `gpu.linalg.knn(model.items, model.items)` finds similar items."""
        return self._table("items")

    def save(self, folder: Location, *, seen: bool = True) -> None:
        """Write the model for `load` and `ML_PREDICT`, replacing any recommender there in one step.

        Args:
            seen: Also store which pairs were rated, so that `recommend` can leave them out after a load.
        """
        bundles.RECOMMENDERS.at(path := locate(folder, "folder")).prepare()
        tables = {
            name: table if isinstance(table, pa.Table) else to_arrow(table)
            for name, table in self._tables.items()
            if seen or name != "seen"
        }
        factors = als_files.Factors(tables, self.mean, self.user_column, self.item_column)
        als_files.to_bundle(factors).write(path)

    def predict(
        self, table: TableOrStream, *, output: str = "score", device: str | None = None
    ) -> TableOrStream:
        """The table's columns, plus the score of each row's user and item. Lazy; the table may be a stream.

        A user or item that had no ratings has a vector and a bias of 0. A NULL id gives NULL.
        """
        self._t_env = self._t_env or bridge_behind(table).t_env
        self._check_pairs(table)
        references = {}
        for name, factors in (("users", self.users), ("items", self.items)):
            manifest = manifest_of(factors)
            assert manifest is not None
            references[name] = manifest.reference
        stage = Stage(
            name="als",
            inputs=[self.user_column, self.item_column],
            outputs={check_text(output, "output"): parse_type("FLOAT")},
            library="arrow",
            function=tasks.PairStage,
            constants={"mean": self.mean},
            tables=references,
            trusted=True,
        )
        return add_stage(
            table, stage, Placement(device, stay_on_cpu="one dot product a row cannot pay for a GPU")
        )

    def recommend(
        self,
        k: int = 10,
        *,
        users: Any = None,
        exclude: Table | bool = True,
        workers: int | None = None,
        device: str | None = None,
    ) -> Table:
        """Each user's `k` best items, now: the user and item columns, `score`, and `item_rank` from 1.

        Args:
            users: An id or several. Unset, all users.
            exclude: A table of the pairs to leave out. True leaves out those that the model was trained on,
                and False none.
        """
        if exclude is True and "seen" not in self._tables:
            raise UsageError("The model was saved without its rated pairs. Pass exclude= a table, or False.")
        if not isinstance(exclude, bool):
            self._t_env = self._t_env or bridge_behind(exclude).t_env
        strings = holds_strings(schema_of_table(self.users), "id", "users")
        wanted = None if users is None else id_list(users, strings, "users")
        task = tasks.best_items(self.user_column, self.item_column, self.mean, check_count(k, "k"), wanted)
        inputs = {"users": self.users, "items": self.items}
        if exclude is not False:
            seen = self._table("seen") if exclude is True else exclude
            self._check_pairs(seen)
            inputs["seen"] = algorithms.narrowed(seen, [self.user_column, self.item_column])
        done = algorithms.run("recommend", task, inputs, outputs=["result"], workers=workers, device=device)
        return done.tables["result"]

    def _table(self, name: str) -> Table:
        """A loaded model's rows become a table when they are first needed."""
        if isinstance(self._tables[name], pa.Table):
            self._t_env = self._t_env or environment()
            self._tables[name] = from_arrow(self._t_env, self._tables[name])
        return self._tables[name]

    def _check_pairs(self, table: Table | DataStream) -> None:
        schema = schema_of_table(table)
        for name, factors in ((self.user_column, self.users), (self.item_column, self.items)):
            require_columns(schema, [name], advice="Rename one to it, as in the training ratings.")
            strings = holds_strings(schema_of_table(factors), "id", "an id")
            if holds_strings(schema, name, "an id") != strings:
                raise UsageError(
                    f"Column {name!r} held {'strings' if strings else 'integers'} in training. Cast it."
                )


def als(
    ratings: Table,
    rank: int = 32,
    *,
    user: str = "user",
    item: str = "item",
    rating: str | None = "rating",
    implicit: bool = False,
    iterations: int = 10,
    regularization: float = 0.1,
    alpha: float | None = None,
    seed: int = 0,
    workers: int | None = None,
    device: str | None = None,
) -> ALSModel:
    """Learn a vector of `rank` values for each user and each item, now.

    Args:
        rank: The values in each vector.
        iterations: How often users and items are solved for in turn.
        seed: Seeds the first vectors.
        user, item: Columns of integer or string ids.
        rating: A column of numbers. With `implicit`, None counts each row as one event.
        implicit: The numbers are counts or strengths, and every pair that has none is a weak "no".
        regularization: The ridge on each vector, for each of its ratings.
        alpha: With `implicit`, a pair's confidence is 1 + alpha times its summed rating. Unset, 1.
    """
    task = tasks.als(
        schema_of_table(ratings),
        rank=rank,
        user=user,
        item=item,
        rating=rating,
        implicit=implicit,
        iterations=iterations,
        regularization=regularization,
        alpha=alpha,
        seed=seed,
    )
    outputs = ["users", "items", "seen"]
    done = algorithms.run("als", task, {"input": ratings}, outputs=outputs, workers=workers, device=device)
    return ALSModel(done.tables, done.values[0], user, item)
