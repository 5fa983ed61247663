"""`flink-gpu embed`: train, evaluate, query and export graph embeddings. Only training needs Flink."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import flink_gpu as gpu
from flink_gpu.cli import embed_nodes
from flink_gpu.cli.embed_options import ConfigFile, with_training_settings
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.gnn.config import EncoderConfig
from flink_gpu.errors import StorageError, UsageError

if TYPE_CHECKING:
    import pyarrow as pa

    from flink_gpu.embeddings import Metrics

app = typer.Typer(help="Train, evaluate, query and export graph embeddings.", no_args_is_help=True)

ModelFolder = Annotated[Path, typer.Argument(help="The folder that `embed train` wrote.")]
Device = Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Known = Annotated[
    list[str] | None, typer.Option(help="A file of other true edges, to leave out. Repeatable.")
]
Columns = Annotated[
    str | None,
    typer.Option(help="The files' columns, such as head,tail,relation; - skips one. Unset, detected."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_ONLY_LINKS = "applies to link prediction, and this model classifies nodes"


@app.command()
@with_training_settings
def train(
    edges: Annotated[str, typer.Argument(help="A file of edges.")],
    output: Annotated[Path, typer.Option(help="Folder for the model, its checkpoint and report.html.")],
    validation: Annotated[str | None, typer.Option(help="Edges, or labels, to judge each epoch by.")] = None,
    test: Annotated[str | None, typer.Option(help="Edges, or labels, to judge the model by.")] = None,
    split: Annotated[
        str | None, typer.Option(help="Hold out validation and test data by ratios, such as 0.9,0.05,0.05.")
    ] = None,
    features: Annotated[
        str | None, typer.Option(help="A file of nodes, each with a vector, for an encoder.")
    ] = None,
    labels: Annotated[
        str | None, typer.Option(help="A file of nodes, each with a label: train a classifier.")
    ] = None,
    columns: Columns = None,
    preset: Annotated[str | None, typer.Option(help="fast or best.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the output's checkpoint.")] = False,
    warm_start: Annotated[Path | None, typer.Option(help="A model whose vectors to start from.")] = None,
    device: Device = None,
    cluster: Annotated[str | None, typer.Option(help="host:port of a Flink session cluster.")] = None,
    config: ConfigFile = None,
    **settings: Any,
) -> None:
    """Train a model in a Flink job. Settings that are left out are chosen from the graph's size."""
    from flink_gpu.compute.embeddings.splitting import split_edges

    if split is not None and (validation or test):
        raise UsageError("--split holds out data itself. Leave out either it, or --validation and --test.")
    settings = {name: value for name, value in settings.items() if value is not None}
    if labels is not None:
        embed_nodes.refuse("applies to link prediction, and --labels trains a classifier", preset=preset)
        parts = embed_nodes.held_out_labels(
            labels, validation, test, _ratios(split) if split else None, settings
        )
        _scan(edges, columns)
        t_env = gpu.environment(1, cluster=cluster)
        settings |= {"resume": resume, "warm_start": warm_start, "device": device}
        settings["features"] = features and embed_nodes.read_features(t_env, features)
        embed_nodes.train(
            t_env, gpu.read_edges(t_env, edges, columns=_roles(columns)), parts, output, **settings
        )
        if split is not None:
            _write_split(parts, output / "split")
            typer.echo(f"Split:  {output / 'split'}")
        return
    encoder = {name: settings.pop(name) for name in EncoderConfig.names() if name in settings}
    EncoderConfig.create(**encoder)
    if features is None and "encoder" not in encoder:
        embed_nodes.refuse("is a setting of an encoder, and there is no --encoder", **encoder)
    seed = TrainingConfig.create(preset, **settings).seed
    held_out = {name: _read(path, columns) for name, path in (("valid", validation), ("test", test)) if path}
    if split is None:
        _scan(edges, columns)
        t_env = gpu.environment(1, cluster=cluster)
        training = gpu.persist(gpu.read_edges(t_env, edges, columns=_roles(columns)))
    else:
        parts = dict(
            zip(
                ("train", "valid", "test"),
                split_edges(_read(edges, columns), _ratios(split), seed),
                strict=True,
            )
        )
        held_out = {name: parts[name] for name in ("valid", "test") if parts[name].num_rows}
        t_env = gpu.environment(1, cluster=cluster)
        training = gpu.from_arrow(t_env, parts["train"])
    tables = {name: gpu.from_arrow(t_env, rows) for name, rows in held_out.items()}

    model = gpu.embeddings.train(
        training,
        validation=tables.get("valid"),
        known=[tables["test"]] if len(tables) == 2 else [],
        output=output,
        preset=preset,
        resume=resume,
        warm_start=warm_start,
        device=device,
        progress=True,
        features=None if features is None else embed_nodes.read_features(t_env, features),
        **encoder,
        **settings,
    )
    typer.echo(f"Model:  {output}")
    if split is not None:
        _write_split(parts, output / "split")
        typer.echo(f"Split:  {output / 'split'}")
    metrics = None
    if "test" in tables:
        metrics = model.evaluate(tables.pop("test"), [training, *tables.values()], device=device)
    model.report(output / "report.html", metrics)
    typer.echo(f"Report: {output / 'report.html'}")
    if metrics is not None:
        typer.echo(describe(metrics))


@app.command("eval")
def evaluate(
    folder: ModelFolder,
    test: Annotated[str, typer.Argument(help="A file of edges to rank, or of labels for a classifier.")],
    known: Known = None,
    candidates: Annotated[int | None, typer.Option(help="Rank among a sample of this many entities.")] = None,
    seed: Annotated[int, typer.Option(help="Seed of that sample.")] = 0,
    columns: Columns = None,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report here.")] = None,
    device: Device = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Rank the head and tail of each test edge. Pass the training and validation files as --known."""
    model = gpu.embeddings.load(folder)
    if isinstance(model, gpu.embeddings.Classifier):
        flags = {"known": known, "candidates": candidates, "columns": columns, "report": report}
        embed_nodes.refuse(_ONLY_LINKS, **flags, seed=seed or None, device=device)
        return embed_nodes.evaluate(model, test, as_json)
    others = [_read(path, columns) for path in known or ()]
    metrics = model.evaluate(_read(test, columns), others, candidates=candidates, seed=seed, device=device)
    if not others:
        typer.echo("Without --known, true training edges count as mistakes.", err=True)
    typer.echo(json.dumps(dataclasses.asdict(metrics)) if as_json else describe(metrics))
    if report is not None:
        model.report(report, metrics)


@app.command()
def predict(
    folder: ModelFolder,
    head: str | None = None,
    relation: str | None = None,
    tail: str | None = None,
    node: Annotated[
        list[str] | None, typer.Option(help="A node to classify. Repeatable; unset, all.")
    ] = None,
    k: Annotated[int | None, typer.Option("-k", "--k", help="How many answers.", show_default="10")] = None,
    known: Known = None,
    columns: Columns = None,
    device: Device = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Given two of --head, --relation and --tail, print the best answers for the third; or classify nodes."""
    model = gpu.embeddings.load(folder)
    if isinstance(model, gpu.embeddings.Classifier):
        flags = {"head": head, "relation": relation, "tail": tail, "known": known, "columns": columns}
        embed_nodes.refuse(_ONLY_LINKS, **flags, k=k, device=device)
        return embed_nodes.predict(model, node, as_json)
    embed_nodes.refuse("applies to a classifier, and this model predicts links", node=node)
    others = [_read(path, columns) for path in known or ()]
    answers = model.predict(head, relation, tail, k=10 if k is None else k, known=others, device=device)
    if as_json:
        typer.echo(json.dumps([answer._asdict() for answer in answers]))
    else:
        for name, score in answers:
            typer.echo(f"{name}\t{score:.4f}")


@app.command()
def export(
    folder: ModelFolder,
    output: Annotated[Path, typer.Option(help="Folder to write into.")],
    format: Annotated[str, typer.Option(help="parquet, npy, tsv or projector.")] = "parquet",
    config: ConfigFile = None,
) -> None:
    """Write the vectors, with all that is needed to recompute scores; or a classifier's predictions."""
    for path in gpu.embeddings.load(folder).export(output, format):
        typer.echo(path)


def describe(metrics: "Metrics") -> str:
    unseen = f" {metrics.unseen:,} more have a name that training never saw." if metrics.unseen else ""
    return (
        f"Ranked {metrics.edges:,} test edges among {metrics.candidates:,} entities.{unseen}\n"
        f"MRR {metrics.mrr:.3f}  Hits@1 {metrics.hits_at_1:.3f}  Hits@3 {metrics.hits_at_3:.3f}  "
        f"Hits@10 {metrics.hits_at_10:.3f}  mean rank {metrics.mean_rank:.1f}  AUC {metrics.auc:.3f}"
    )


def _roles(columns: str | None) -> list[str | None] | None:
    return (
        None
        if columns is None
        else [None if role == "-" else role for role in columns.replace(" ", "").split(",")]
    )


def _scan(path: str, columns: str | None) -> Any:
    """Plan the reading of a file, which finds most faults before a JVM has started."""
    from flink_gpu.formats.edges import scan_edges

    return scan_edges(path, columns=_roles(columns))


def _read(path: str, columns: str | None) -> "pa.Table":
    return _scan(path, columns).to_arrow()


def _ratios(split: str) -> list[float]:
    try:
        return [float(part) for part in split.split(",")]
    except ValueError:
        raise UsageError(f"--split takes three ratios, such as 0.9,0.05,0.05, not {split!r}.") from None


def _write_split(parts: "dict[str, pa.Table]", folder: Path) -> None:
    import pyarrow.csv

    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, rows in parts.items():
            pyarrow.csv.write_csv(rows, folder / f".{name}.csv")
            (folder / f".{name}.csv").replace(folder / f"{name}.csv")
    except OSError as error:
        raise StorageError(f"Cannot write the split to {folder}: {error}.") from error
