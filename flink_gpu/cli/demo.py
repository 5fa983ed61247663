"""`flink-gpu demo`: read a graph, persist it, train embeddings, find neighbours and score them in SQL."""

import importlib.util
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table as Grid

import flink_gpu as gpu
from flink_gpu.cli.embed import describe
from flink_gpu.cli.flink_options import Cluster, Device, FlinkOptions, environment
from flink_gpu.cli.stdlib_graph import standard_library_edges
from flink_gpu.errors import DataError

if TYPE_CHECKING:
    import pyarrow as pa
    from pyflink.table import Table, TableEnvironment

    from flink_gpu.embeddings import Model

_SHOWN = 6
_NEIGHBOURS = 4
_WELL_KNOWN = (
    *("gzip.GzipFile", "queue.Queue", "fractions.Fraction"),
    *("socketserver.TCPServer", "asyncio.tasks", "smtplib"),
)

# Would a neighbour fit where its entity stands? Each neighbour takes over one of the entity's edges.
_SWAPPED_EDGES = """
SELECT n.id, n.neighbor_rank, n.neighbor AS head, e.relation, e.tail
FROM neighbours AS n JOIN examples AS e ON n.id = e.head
"""


def demo(
    edges: Annotated[
        str | None, typer.Option(metavar="FILE", help="An edge list. Unset, Python's standard library.")
    ] = None,
    device: Device = None,
    cluster: Cluster = None,
    options: FlinkOptions = None,
) -> None:
    """Train graph embeddings on Flink, then find neighbours and score them in SQL."""
    from flink_gpu.formats.edges import scan_edges
    from flink_gpu.runtime.options import check_device

    started = time.monotonic()
    console = Console(markup=False, emoji=False, highlight=False)

    def step(title: str) -> None:
        console.print(f"\n{title}", style="bold", soft_wrap=True)

    if device is not None:
        options = [*(options or ()), f"gpu.device={check_device(device)}"]
    step(f"1. Read {edges or 'the imports, classes and inheritance of the standard library'}")
    if edges is not None:
        scan_edges(edges)
    # The JVM starts while this process parses and imports.
    with ThreadPoolExecutor(1) as pool:
        parsed = pool.submit(_prepare, edges is None)
        t_env = environment(1, cluster, options)
        library = parsed.result()
    graph = gpu.persist(gpu.read_edges(t_env, edges)) if library is None else gpu.from_arrow(t_env, library)
    try:
        training, validation, test = gpu.embeddings.split(graph)
    except DataError as error:
        raise DataError(
            f"{edges} is too small or sparse for the demo, which holds out a tenth of the edges and "
            "must still train every entity. `flink-gpu embed train` needs no held-out edges."
        ) from error

    step("2. Train ComplEx embeddings")
    rows = gpu.to_arrow(training)
    epochs = min(max(200_000 // rows.num_rows, 2), 30)
    model = gpu.embeddings.train(
        training, validation=validation, known=[test], dim=64, negatives=200, epochs=epochs, progress=True
    )

    step("3. Predict held-out edges")
    console.print(describe(model.evaluate(test, known=[training, validation])), soft_wrap=True)

    step("4. Find nearest neighbours")
    examples = _examples(rows, _WELL_KNOWN if edges is None else ())
    neighbours = _neighbours(t_env, model, examples["head"].to_pylist())
    _print_neighbours(console, neighbours)

    has_udfs = _has_udfs()
    step(
        "5. Score each neighbour in its entity's place, "
        + ("with a SQL UDF" if has_udfs else "with map_batches: SQL UDFs need Apache Beam, which is missing")
    )
    t_env.create_temporary_view("neighbours", gpu.from_arrow(t_env, neighbours))
    t_env.create_temporary_view("examples", gpu.from_arrow(t_env, examples))
    _print_scores(console, gpu.to_arrow(_scored(t_env, model, has_udfs)))
    console.print(f"\nDone in {time.monotonic() - started:.0f} s.")


def _prepare(parses_library: bool) -> "pa.Table | None":
    import pyarrow as pa

    importlib.import_module("flink_gpu.embeddings")
    if not parses_library:
        return None
    return pa.table(
        list(map(list, zip(*standard_library_edges(), strict=True))), ["head", "relation", "tail"]
    )


def _examples(edges: "pa.Table", preferred: tuple[str, ...]) -> "pa.Table":
    """One edge each of a few entities: the preferred ones, or else the best connected."""
    import pyarrow.compute as pc

    heads, tails = (
        Counter({entry["values"]: entry["counts"] for entry in pc.value_counts(edges[name]).to_pylist()})
        for name in ("head", "tail")
    )
    names = [name for name in preferred if name in heads] or [name for name, _ in heads.most_common(_SHOWN)]
    chosen = []
    for name in names:
        own = edges.filter(pc.equal(edges["head"], name)).select(["head", "relation", "tail"]).to_pylist()
        # Take a tail that others share too, but that is no hub.
        own = [edge for edge in own if tails[edge["tail"]] > 3] or own
        chosen.append(sorted(own, key=lambda edge: (tails[edge["tail"]], edge["tail"]))[len(own) // 3])
    return type(edges).from_pylist(chosen)


def _neighbours(t_env: "TableEnvironment", model: "Model", names: list[str]) -> "pa.Table":
    import pyarrow.compute as pc
    from pyflink.table.expressions import col

    entities = model.entities(t_env)
    found = gpu.linalg.knn(
        entities.where(col("id").in_(*names)), entities, k=_NEIGHBOURS + 1, metric="cosine"
    )
    rows = gpu.to_arrow(found).select(["id", "neighbor", "score", "neighbor_rank"])
    return rows.filter(pc.not_equal(rows["id"], rows["neighbor"]))


def _has_udfs() -> bool:
    return importlib.util.find_spec("apache_beam") is not None


def _scored(t_env: "TableEnvironment", model: "Model", has_udfs: bool) -> "Table":
    if not has_udfs:
        return model.score(t_env.sql_query(_SWAPPED_EDGES))
    t_env.create_temporary_function("edge_score", model.udf())
    return t_env.sql_query(f"SELECT *, edge_score(head, relation, tail) AS score FROM ({_SWAPPED_EDGES})")


def _print_neighbours(console: Console, neighbours: "pa.Table") -> None:
    grid = Grid("entity", "nearest, by cosine", box=None, header_style="dim")
    for name, rows in _by_entity(neighbours).items():
        grid.add_row(name, ", ".join(f"{row['neighbor']} ({row['score']:.2f})" for row in rows))
    console.print(grid)


def _print_scores(console: Console, scored: "pa.Table") -> None:
    grid = Grid("known edge", "the same edge from a neighbour, with its score", box=None, header_style="dim")
    for name, rows in _by_entity(scored).items():
        known = f"{name} {rows[0]['relation']} {rows[0]['tail']}"
        grid.add_row(known, ", ".join(f"{row['head']} ({row['score']:.1f})" for row in rows))
    console.print(grid)


def _by_entity(table: "pa.Table") -> dict[str, list[dict[str, Any]]]:
    groups: dict[str, list[dict[str, Any]]] = {}
    for row in table.sort_by([("id", "ascending"), ("neighbor_rank", "ascending")]).to_pylist():
        groups.setdefault(row["id"], []).append(row)
    return groups
