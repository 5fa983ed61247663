"""ALS and the recommender networks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flink_gpu.compute import bundles
from flink_gpu.compute.fitting.request import TrainingRequest
from flink_gpu.compute.recommend import als_files, scoring, tasks, trainer
from flink_gpu.compute.recommend.config import TowerConfig, TrainingConfig
from flink_gpu.compute.recommend.labels import Label, labels_in, positives_of
from flink_gpu.compute.recommend.learning import Learning, earlier_model
from flink_gpu.compute.recommend.metrics import figures_of
from flink_gpu.compute.recommend.network_files import Recommender
from flink_gpu.compute.recommend.specs import History
from flink_gpu.compute.training.context import INPUT
from flink_gpu.errors import UsageError
from flink_gpu.runtime.types import arrow_schema
from flink_gpu.worker.serving.calls import Call, Outcome
from flink_gpu.worker.serving.declaring import algorithm


@algorithm("model")
def als(call: Call, *, users: str | None, items: str | None, **settings: Any) -> Outcome:
    """Factorises a table of ratings. The model gives the score of a user and an item.

    Args:
        rating: A column of numbers. With `implicit`, an empty name counts each row as one event.
        users: A name under which the users' `id`, `vector` and `bias` are persisted too.
        items: A name under which the items' `id`, `vector` and `bias` are persisted too.
    """
    task = tasks.als(call.schema(), rating=settings.pop("rating") or None, **settings)
    bundles.RECOMMENDERS.at(call.folder).prepare()
    call.keep(users=users, items=items, seen=None)
    mean = task(call.gang)
    rows, columns = call.gather(), (settings["user"], settings["item"])
    if call.gang.rank == 0:
        factors = als_files.Factors({name: call.table(name) for name in rows}, mean, *columns)
        als_files.to_bundle(factors).write(call.folder)
    figures = {"users": rows["users"], "items": rows["items"], "ratings": rows["seen"], "mean": mean}
    return Outcome(figures, columns, "FLOAT")


@algorithm("model", config=TrainingConfig, clears_card=True)
def train_recommender(call: Call, *, history: Sequence[Sequence[str]] = (), **settings: Any) -> Outcome:
    """Trains a network on labelled rows. The model gives a row's probability of a yes, or a number.

    Args:
        label: The column to predict, or several with commas between them.
        positive: The labels' value that means yes.
        categorical: Columns of strings, integers or lists of them.
        history: Pairs of a column of lists and the categorical feature whose earlier values it holds.
        model: The network: wide_deep (the default), deepfm, dlrm or dcn_v2.
    """
    request, schema = call.request(settings), arrow_schema(call.schema())
    labels = settings["label"] = labels_in(schema, settings["label"])
    settings["positive"] = positives_of(
        schema, [n for n in labels if n not in settings["regression"]], settings["positive"]
    )
    if any(len(pair) != 2 for pair in history):
        raise UsageError(
            "Each history is a column of lists and a categorical feature, such as recent and item."
        )
    settings["categorical"] = [*settings["categorical"], *(History(*pair) for pair in history)]
    model = _trained(call, request, Learning.create(schema, request, **settings))
    if model is None:
        return Outcome()
    return Outcome(
        _figures(model),
        tuple(model.features.columns),
        "DOUBLE" if settings["regression"] else "FLOAT",
        labels if labels[1:] else (),
    )


@algorithm(
    "model",
    config=TowerConfig,
    leaves_out=["model", "bottom", "cross_layers", "cross_rank"],
    clears_card=True,
)
def two_tower(call: Call, *, user: Sequence[str] = (), item: Sequence[str] = (), **settings: Any) -> Outcome:
    """Learns vectors for users and items from clicks. The model scores a pair, or gives either's vector.

    Args:
        user: The columns of the user's features, with that of the ids first.
        item: The columns of the item's features, with that of the ids first.
    """
    request = call.request(settings)
    model = _trained(
        call, request, Learning.of_pairs(arrow_schema(call.schema()), request, user, item, **settings)
    )
    return Outcome() if model is None else Outcome(_figures(model), tuple(model.features.columns), "FLOAT")


@algorithm("trained")
def evaluate_recommender(call: Call, *, positive: Any = None, **settings: Any) -> Outcome:
    """Measures a recommender network on labelled rows."""
    bundle = bundles.Bundle.read(call.folder)
    if bundle.format != bundles.NETWORK_FORMAT:
        raise UsageError(
            f"{call.folder} holds an ALS model. Compare its ML_PREDICT with the ratings in a query."
        )
    features, schema = Recommender(bundle).check().features, arrow_schema(call.schema())
    labels = [each.column for each in getattr(features.label, "labels", ()) if isinstance(each, Label)]
    evaluation = scoring.Evaluation.create(
        features, schema, positives_of(schema, labels, positive), **settings
    )
    return Outcome(figures_of(evaluation(call.gang, bundle)))


def _trained(call: Call, request: TrainingRequest, learning: Learning) -> Recommender | None:
    """The first rank gets the model."""
    learning.prepare(
        request, arrow_schema(call.schema("validation")) if "validation" in call.inputs else None
    )
    call.gang.inputs[INPUT] = call.gang.inputs.pop("input")
    trainer.train(call.gang, request, learning)
    return None if call.gang.rank else earlier_model(call.folder)


def _figures(model: Recommender) -> dict[str, Any]:
    judged = [figures_of(epoch.validation) for epoch in model.history if epoch.validation]
    names = [name for name in next(iter(judged), ()) if not name.startswith(("rows", "positives"))]
    figures = {f"validation_{name}": [each[name] for each in judged] for name in names}
    return {"loss": [epoch.loss for epoch in model.history]} | figures
