"""ALS and the recommender networks."""

from __future__ import annotations

from typing import Any

from flink_gpu.compute import bundles
from flink_gpu.compute.recommend import als_files, scoring, tasks, trainer
from flink_gpu.compute.recommend.config import TrainingConfig
from flink_gpu.compute.recommend.labels import value_of
from flink_gpu.compute.recommend.network_files import Recommender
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
def train_recommender(call: Call, **settings: Any) -> Outcome:
    """Trains a network on labelled rows. The model gives the probability that a row is positive.

    Args:
        model: The network: wide_deep, deepfm, dlrm or dcn_v2.
    """
    gang, request, schema = call.gang, call.request(settings), arrow_schema(call.schema())
    validation = arrow_schema(call.schema("validation")) if "validation" in call.inputs else None
    settings["positive"] = value_of(schema, settings["label"], settings["positive"])
    learning = trainer.Learning.create(schema, validation, request, **settings)
    gang.inputs[INPUT] = gang.inputs.pop("input")
    description, files = trainer.train(gang, request, learning)
    # Through the run's folder, since a collective would give every rank the whole model.
    for name, content in files.items() if gang.rank else ():
        with bundles.RECOMMENDERS.writing(gang.folder):
            (gang.folder / f"part-{name}").write_bytes(content)
    _, *others = gang.group.all_gather_objects(list(files))
    if gang.rank:
        return Outcome()
    files |= {name: (gang.folder / f"part-{name}").read_bytes() for names in others for name in names}
    model = Recommender(bundles.Bundle(bundles.NETWORK_FORMAT, description, files)).check()
    model.bundle.write(call.folder)
    figures: dict[str, Any] = {"loss": [epoch.loss for epoch in model.history]}
    for name in ("auc", "log_loss", "accuracy") if "validation" in call.inputs else ():
        figures[f"validation_{name}"] = [getattr(epoch.validation, name, None) for epoch in model.history]
    return Outcome(figures, tuple(model.features.columns), "FLOAT")


@algorithm("trained")
def evaluate_recommender(call: Call, **settings: Any) -> Outcome:
    """Measures a recommender network on labelled rows."""
    bundle = bundles.Bundle.read(call.folder)
    if bundle.format != bundles.NETWORK_FORMAT:
        raise UsageError(
            f"{call.folder} holds an ALS model. Compare its ML_PREDICT with the ratings in a query."
        )
    features, schema = Recommender(bundle).check().features, arrow_schema(call.schema())
    assert features.label is not None
    label = scoring.label_for(features, schema, value_of(schema, features.label.column, settings["positive"]))
    return Outcome(vars(scoring.evaluate(call.gang, bundle, label)))
