"""`flink-gpu recommend`: train, evaluate and apply wide-and-deep models on CSV or Parquet files."""

import json
import math
from typing import Annotated, Any

import typer

import flink_gpu as gpu
from flink_gpu.cli.data_files import DataFile
from flink_gpu.cli.flink_options import Cluster, Device, FlinkOptions, Restarts, environment
from flink_gpu.cli.setting_flags import with_settings
from flink_gpu.compute.recommend.config import TrainingConfig
from flink_gpu.errors import UsageError

app = typer.Typer(help="Train, evaluate and apply wide-and-deep recommenders.", no_args_is_help=True)


def _repeatable(text: str) -> Any:
    return typer.Option(help=f"{text} Repeatable.", rich_help_panel="Features")


Data = Annotated[str, typer.Argument(help="A CSV or Parquet file, or a folder of them.")]
ModelFolder = Annotated[str, typer.Argument(help="The folder or URI that `recommend train` wrote.")]
Positive = Annotated[str | None, typer.Option(help="The label's value that means yes, unless it is 0 or 1.")]
Nulls = Annotated[list[str] | None, typer.Option("--null", help="Text that means NULL in a CSV. Repeatable.")]
Weight = Annotated[str | None, typer.Option(help="A column that says how much each row counts.")]
Workers = Annotated[int, typer.Option(help="The number of workers.")]


@app.command()
@with_settings({"Training settings": TrainingConfig})
def train(
    data: Data,
    label: Annotated[str, typer.Option(help="The column to predict, or several, such as clicked,bought.")],
    output: Annotated[str, typer.Option(help="Folder or URI for the model and its checkpoints.")],
    positive: Positive = None,
    regression: Annotated[list[str] | None, typer.Option(help="Labels that are numbers. Repeatable.")] = None,
    weight: Weight = None,
    dense: Annotated[list[str] | None, _repeatable("Columns of numbers, such as age,hours.")] = None,
    categorical: Annotated[list[str] | None, _repeatable("Columns of strings, integers or lists.")] = None,
    cross: Annotated[list[str] | None, _repeatable("Features to combine, such as age,job.")] = None,
    history: Annotated[
        list[str] | None, _repeatable("COLUMN=FEATURE lists that feature's earlier values.")
    ] = None,
    hash_buckets: Annotated[list[str] | None, _repeatable("COLUMN=N hashes a column into N rows.")] = None,
    separator: Annotated[list[str] | None, _repeatable("COLUMN=TEXT splits a column into lists.")] = None,
    weights: Annotated[list[str] | None, _repeatable("COLUMN=OTHER weights a list's values.")] = None,
    min_count: Annotated[
        int | None, typer.Option(help="Rarer values count as unseen. Unset, 2.", rich_help_panel="Features")
    ] = None,
    buckets: Annotated[
        int, typer.Option(help="Quantile buckets for each dense column, or 0.", rich_help_panel="Features")
    ] = 64,
    validation: Annotated[str | None, typer.Option(help="Rows that choose the best epoch.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the output's checkpoint.")] = False,
    warm_start: Annotated[str | None, typer.Option(help="A model to start from.")] = None,
    restarts: Restarts = None,
    nulls: Nulls = None,
    workers: Workers = 1,
    device: Device = None,
    cluster: Cluster = None,
    options: FlinkOptions = None,
    **settings: Any,
) -> None:
    """Train a model in a Flink job. Settings that are left out are chosen from the table's size."""
    from flink_gpu.compute.recommend.labels import labels_in
    from flink_gpu.compute.recommend.learning import earlier_model
    from flink_gpu.compute.recommend.metrics import describe
    from flink_gpu.compute.recommend.specs import Categorical, Cross, FeatureSpecs, History
    from flink_gpu.storage.paths import as_path

    folder = as_path(output, "--output")
    for name in ("hidden", "bottom"):
        if settings[name] is not None:
            settings[name] = [_integer(width, name) for width in _names([settings[name]])]
    old = earlier_model(None if warm_start is None else as_path(warm_start, "--warm-start"))
    if old is None:
        TrainingConfig.create(**settings)
    columns, histories = _names(categorical), dict(text.partition("=")[::2] for text in history or ())
    hashes = _by_column(hash_buckets, "hash-buckets", columns)
    separators = _by_column(separator, "separator", [*columns, *histories])
    weighted = _by_column(weights, "weights", columns)
    features: dict[str, Any] = {
        "dense": _names(dense),
        "categorical": [
            Categorical(
                column,
                min_count=None if column in hashes else min_count,
                hash_buckets=_integer(hashes[column], "hash-buckets") if column in hashes else None,
                separator=separators.get(column),
                weights=weighted.get(column),
            )
            for column in columns
        ]
        + [History(column, of, separator=separators.get(column)) for column, of in histories.items()],
        "crosses": [Cross(_names([members]), min_count=min_count) for members in cross or ()],
        "buckets": buckets,
    }
    texts = dict.fromkeys(
        [*separators, *(histories[name] for name in separators if name in histories)], "strings"
    )
    source = DataFile(data, nulls, texts if old is None else old.features.specs.kinds, _names([label]))
    kinds = (old.features.specs if old else FeatureSpecs.create(source.scan.schema, **features)).kinds
    labels, numbers = labels_in(source.scan.schema, label), _names(regression)
    held_out = (
        None
        if validation is None
        else DataFile(
            validation, nulls, {name: kind for name, kind in kinds.items() if kind == "strings"}, labels
        )
    )
    t_env = environment(workers, cluster, options)
    trained = gpu.recommend.train(
        source.table(t_env),
        labels,
        positive=source.positives([name for name in labels if name not in numbers], positive),
        regression=numbers,
        weight=weight,
        warm_start=warm_start,
        validation=held_out and held_out.table(t_env),
        output=folder,
        resume=resume,
        restarts=restarts,
        device=device,
        progress=True,
        **features,
        **settings,
    )
    typer.echo(f"Model: {folder}")
    if validated := [epoch for epoch in trained.history if epoch.validation]:
        best = max(validated, key=lambda epoch: epoch.merit)
        typer.echo(f"Validation, epoch {best.number}: {describe(best.validation)}")


@app.command("eval")
def evaluate(
    folder: ModelFolder,
    data: Data,
    positive: Annotated[str | None, typer.Option(help="If these rows spell the labels otherwise.")] = None,
    weight: Weight = None,
    by: Annotated[str | None, typer.Option(help="Rank the rows within this column's groups.")] = None,
    k: Annotated[
        int | None, typer.Option("-k", "--k", help="A group's best rows that count.", show_default="10")
    ] = None,
    nulls: Nulls = None,
    workers: Workers = 1,
    device: Device = None,
    cluster: Cluster = None,
    options: FlinkOptions = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print the AUC, log loss and accuracy over all rows, or the errors of a regression."""
    from flink_gpu.compute.recommend.metrics import describe, figures_of
    from flink_gpu.storage.paths import as_path

    model = gpu.recommend.load(folder)
    if not isinstance(model, gpu.recommend.Model):
        kind = "an ALS" if isinstance(model, gpu.recommend.ALSModel) else "a two-tower"
        raise UsageError(
            f"{as_path(folder)} holds {kind} model, which has no label. Use `recommend predict`."
        )
    source = _source_for(model, data, nulls)
    table = source.table(environment(workers, cluster, options))
    labels = [name for name, value in model.features.objective.asked[0] if value is not None]
    metrics = model.evaluate(
        table, positive=source.positives(labels, positive), weight=weight, by=by, k=k, device=device
    )
    figures = {name: None if math.isnan(each) else each for name, each in figures_of(metrics).items()}
    typer.echo(json.dumps(figures) if as_json else describe(metrics))


@app.command()
def predict(
    folder: ModelFolder,
    data: Data,
    output: Annotated[str, typer.Option(help="Folder or URI for Parquet files: the rows, with their score.")],
    score: Annotated[str, typer.Option(help="The name of the new column.")] = "score",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace Parquet files there.")] = False,
    nulls: Nulls = None,
    workers: Workers = 1,
    device: Device = None,
    cluster: Cluster = None,
    options: FlinkOptions = None,
) -> None:
    """Add each row's score, in a Flink job."""
    from flink_gpu.storage.paths import as_path

    model, target = gpu.recommend.load(folder), as_path(output, "--output")
    table = _source_for(model, data, nulls).table(environment(workers, cluster, options))
    gpu.write_parquet(model.predict(table, output=score, device=device), target, overwrite=overwrite)
    typer.echo(f"Scores: {target}")


def _source_for(model: Any, path: str, nulls: list[str] | None) -> DataFile:
    if isinstance(model, gpu.recommend.ALSModel):
        return DataFile(path, nulls, {}, [model.user_column, model.item_column])
    return DataFile(path, nulls, model.features.specs.kinds)


def _names(flags: list[str] | None) -> list[str]:
    return [name.strip() for flag in flags or () for name in flag.split(",") if name.strip()]


def _by_column(flags: list[str] | None, flag: str, columns: list[str]) -> dict[str, str]:
    values = {}
    for text in flags or ():
        column, _, values[column] = text.partition("=")
        if column not in columns or not values[column]:
            raise UsageError(f"--{flag} takes COLUMN=VALUE for a column in --categorical, not {text!r}.")
    return values


def _integer(text: str, flag: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise UsageError(f"--{flag} needs whole numbers, not {text!r}.") from None
