"""`flink-gpu embed`: train, evaluate, query and export graph embeddings. Using a model needs no Flink."""

import dataclasses
import io
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import flink_gpu as gpu
from flink_gpu.cli import embed_nodes, embed_preprocess
from flink_gpu.cli.data_files import DataFile
from flink_gpu.cli.embed_options import ConfigFile
from flink_gpu.cli.embed_preprocess import Columns, Features, Parallelism, Split
from flink_gpu.cli.flink_options import Cluster, Device, FlinkOptions, Restarts, environment
from flink_gpu.cli.setting_flags import with_settings
from flink_gpu.compute.embeddings.config import TrainingConfig
from flink_gpu.compute.embeddings.gnn.config import EncoderConfig
from flink_gpu.errors import UsageError

if TYPE_CHECKING:
    import pyarrow as pa

    from flink_gpu.embeddings import Metrics
    from flink_gpu.storage.paths import AnyPath

app = typer.Typer(help="Train, evaluate, query and export graph embeddings.", no_args_is_help=True)
app.command()(embed_preprocess.preprocess)

ModelFolder = Annotated[str, typer.Argument(help="The folder or URI that `embed train` wrote.")]
Known = Annotated[
    list[str] | None, typer.Option(help="A file of other true edges, to leave out. Repeatable.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_ONLY_LINKS = "applies to link prediction, and this model classifies nodes"


@app.command()
@with_settings({"Training settings": TrainingConfig, "Encoder settings": EncoderConfig})
def train(
    edges: Annotated[
        str, typer.Argument(help="A file of edges, or the folder that `embed preprocess` wrote.")
    ],
    output: Annotated[str, typer.Option(help="Folder or URI for the model, its checkpoint and report.html.")],
    validation: Annotated[str | None, typer.Option(help="Edges, or labels, to judge each epoch by.")] = None,
    test: Annotated[str | None, typer.Option(help="Edges, or labels, to judge the model by.")] = None,
    split: Split = None,
    features: Features = None,
    labels: Annotated[
        str | None, typer.Option(help="A file of nodes, each with a label: train a classifier.")
    ] = None,
    columns: Columns = None,
    preset: Annotated[str | None, typer.Option(help="fast or best.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the output's checkpoint.")] = False,
    warm_start: Annotated[str | None, typer.Option(help="A model whose vectors to start from.")] = None,
    device: Device = None,
    workers: Annotated[
        int, typer.Option(min=1, help="Ranks that share the partitions and train at once.")
    ] = 1,
    restarts: Restarts = None,
    parallelism: Parallelism = 1,
    cluster: Cluster = None,
    options: FlinkOptions = None,
    config: ConfigFile = None,
    **settings: Any,
) -> None:
    """Train a model in a Flink job. Settings that are left out are chosen from the graph's size."""
    from flink_gpu.storage.paths import as_path

    settings = {name: value for name, value in settings.items() if value is not None}
    ratios = embed_preprocess.ratios(split, validation, test)
    folder = as_path(output, "--output")
    is_graph = embed_preprocess.is_graph(edges)
    if is_graph:
        given = {} if labels is not None else {"validation": validation, "test": test, "split": split}
        embed_nodes.refuse("belongs to `embed preprocess` for this graph", columns=columns, **given)
    else:
        embed_preprocess.scan(edges, columns)

    def open_edges() -> tuple[Any, Any]:
        t_env = environment(parallelism, cluster, options)
        if is_graph:
            return t_env, gpu.embeddings.load_graph(t_env, edges)
        return t_env, embed_preprocess.table(t_env, edges, columns)

    run: dict[str, Any] = {"resume": resume, "warm_start": warm_start, "device": device, "workers": workers}
    run |= {"restarts": restarts, "output": folder, "progress": True}
    if labels is not None:
        embed_nodes.refuse("applies to link prediction, and --labels trains a classifier", preset=preset)
        parts = embed_nodes.held_out_labels(labels, validation, test, ratios, settings)
        t_env, training = open_edges()
        settings["features"] = None if features is None else embed_nodes.read_features(t_env, features)
        embed_nodes.train(t_env, training, parts, **run, **settings)
        if split is not None:
            _write_split({name: rows.to_batches() for name, rows in parts.items()}, folder)
        return
    encoder = {name: settings.pop(name) for name in EncoderConfig.names() if name in settings}
    EncoderConfig.create(**encoder)
    if features is None and "encoder" not in encoder:
        embed_nodes.refuse("is a setting of an encoder, and there is no --encoder", **encoder)
    seed = TrainingConfig.create(preset, **settings).seed
    paths = {name: path for name, path in (("valid", validation), ("test", test)) if path}
    for path in paths.values():
        embed_preprocess.scan(path, columns)
    t_env, training = open_edges()
    if ratios is not None:
        splits = dict(
            zip(("train", "valid", "test"), gpu.embeddings.split(training, ratios, seed=seed), strict=True)
        )
        tables = {
            name: splits[name] for name, ratio in zip(("valid", "test"), ratios[1:], strict=True) if ratio
        }
        training = splits["train"]
    else:
        tables = {name: embed_preprocess.table(t_env, path, columns) for name, path in paths.items()}
        tables = {name: gpu.persist(table, level="disk") for name, table in tables.items()}
        training = training if is_graph else gpu.persist(training, level="disk")

    model = gpu.embeddings.train(
        training,
        validation=tables.get("valid"),
        known=[tables["test"]] if len(tables) == 2 else [],
        preset=preset,
        features=None if features is None else embed_nodes.read_features(t_env, features),
        **run,
        **encoder,
        **settings,
    )
    typer.echo(f"Model:  {folder}")
    if split is not None:
        _write_split({name: embed_preprocess.batches(table) for name, table in splits.items()}, folder)
    metrics = None
    if "test" in tables:
        metrics = model.evaluate(tables.pop("test"), [training, *tables.values()], device=device)
    elif is_graph and training.edges["test"]:
        metrics = model.evaluate(training, device=device)
    from flink_gpu.compute.embeddings.report import place_in

    model.report(page := place_in(folder), metrics)
    typer.echo(f"Report: {page}")
    if metrics is not None:
        typer.echo(describe(metrics))


@app.command("eval")
def evaluate(
    folder: ModelFolder,
    test: Annotated[
        str, typer.Argument(help="Edges to rank, a preprocessed graph, or labels for a classifier.")
    ],
    known: Known = None,
    candidates: Annotated[int | None, typer.Option(help="Rank among a sample of this many entities.")] = None,
    seed: Annotated[int, typer.Option(help="Seed of that sample.")] = 0,
    hits: Annotated[list[int] | None, typer.Option(help="Another k for Hits@k. Repeatable.")] = None,
    columns: Columns = None,
    report: Annotated[str | None, typer.Option(help="Also write an HTML report here.")] = None,
    device: Device = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Rank the head and tail of each test edge. Pass the training and validation files as --known."""
    model = gpu.embeddings.load(folder)
    if isinstance(model, gpu.embeddings.Classifier):
        flags = {"known": known, "candidates": candidates, "columns": columns, "report": report}
        embed_nodes.refuse(_ONLY_LINKS, **flags, seed=seed or None, hits=hits, device=device)
        return embed_nodes.evaluate(model, test, as_json)
    others: list[Any] = [embed_preprocess.pieces(path, columns) for path in known or ()]
    if embed_preprocess.is_graph(test):
        splits, unseen = embed_preprocess.graph_pieces(test)
        edges, others = splits.pop("test"), [*splits.values(), *others]
    else:
        edges, unseen = embed_preprocess.pieces(test, columns), 0
    metrics = model.evaluate(edges, others, candidates=candidates, seed=seed, hits=hits or (), device=device)
    metrics = dataclasses.replace(metrics, unseen=metrics.unseen + unseen)
    if not others:
        typer.echo("Without --known, true training edges count as mistakes.", err=True)
    typer.echo(json.dumps(metrics.figures()) if as_json else describe(metrics))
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
    others = [embed_preprocess.pieces(path, columns) for path in known or ()]
    answers = model.predict(head, relation, tail, k=10 if k is None else k, known=others, device=device)
    if as_json:
        typer.echo(json.dumps([answer._asdict() for answer in answers]))
    else:
        for name, score in answers:
            typer.echo(f"{name}\t{score:.4f}")


@app.command("top-k")
def top_k(
    folder: ModelFolder,
    queries: Annotated[
        str, typer.Argument(help="CSV or Parquet with two of the columns head, relation, tail.")
    ],
    k: Annotated[int, typer.Option("-k", "--k", help="How many answers each query gets.")] = 10,
    known: Known = None,
    columns: Columns = None,
    device: Device = None,
    config: ConfigFile = None,
) -> None:
    """Print the best answers to each query in a file, as CSV. --columns describes the --known files."""
    import pyarrow.csv

    model = gpu.embeddings.load(folder)
    if isinstance(model, gpu.embeddings.Classifier):
        raise UsageError(f"top-k {_ONLY_LINKS}. Use `embed predict`.")
    rows = DataFile(queries, None, dict.fromkeys(("head", "relation", "tail"), "strings")).scan.to_arrow()
    others = [embed_preprocess.pieces(path, columns) for path in known or ()]
    pyarrow.csv.write_csv(model.top_k(rows, k, known=others, device=device), answers := io.BytesIO())
    typer.echo(answers.getvalue(), nl=False)


@app.command()
def export(
    folder: ModelFolder,
    output: Annotated[str, typer.Option(help="Folder or URI to write into.")],
    format: Annotated[str, typer.Option(help="parquet, npy, tsv or projector.")] = "parquet",
    config: ConfigFile = None,
) -> None:
    """Write the vectors, with all that is needed to recompute scores; or a classifier's predictions."""
    for path in gpu.embeddings.load(folder).export(output, format):
        typer.echo(path)


def describe(metrics: "Metrics") -> str:
    unseen = f" {metrics.unseen:,} more have a name that training never saw." if metrics.unseen else ""
    hits = "  ".join(f"Hits@{k} {share:.3f}" for k, share in metrics.hits.items())
    return (
        f"Ranked {metrics.edges:,} test edges among {metrics.candidates:,} entities.{unseen}\n"
        f"MRR {metrics.mrr:.3f}  {hits}  mean rank {metrics.mean_rank:.1f}  AUC {metrics.auc:.3f}"
    )


def _write_split(parts: "Mapping[str, Iterable[pa.RecordBatch]]", folder: "AnyPath") -> None:
    import pyarrow.csv

    from flink_gpu.storage.exports import export_files

    def write(scratch: Path) -> None:
        for name, batches in parts.items():
            with (scratch / f"{name}.csv").open("wb") as file:
                for index, batch in enumerate(batches):
                    pyarrow.csv.write_csv(batch, file, pyarrow.csv.WriteOptions(include_header=index == 0))

    export_files(folder / "split", {"format": "flink-gpu-split", "version": 1, "files": "csv"}, write)
    typer.echo(f"Split:  {folder / 'split'}")
