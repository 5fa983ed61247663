"""A self-contained HTML report: a run's curves, a map of its entities, and its settings."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import torch

from flink_gpu.compute.embeddings.metrics import SIDES, Breakdown, Metrics
from flink_gpu.compute.embeddings.model import Trained
from flink_gpu.errors import StorageError
from flink_gpu.storage.paths import AnyPath
from flink_gpu.storage.replacing import replacing

_MAP_POINTS = 3000
_MOST_RELATIONS = 500
_MAP_LABELS = (7, 18)
_TITLE = re.compile(rb"<title>\w+ embeddings of [\d,]+ entities</title><style>")
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2733; background: #fff; max-width: 940px;
       margin: 2em auto; padding: 0 1em }
.pair { display: flex; flex-wrap: wrap; gap: 0 2em } .pair > section { flex: 1 1 380px }
td { padding: 0 2em 0 0; vertical-align: top } td:first-child { color: #5b6775 }
.grid { max-height: 28em; overflow: auto } .grid td { overflow-wrap: anywhere; min-width: 4em }
th { text-align: left; padding: 0 2em 0 0; position: sticky; top: 0; background: #fff; white-space: nowrap }
svg { width: 100% } svg text { font-size: 11px; fill: #1d2733; pointer-events: none }
line { stroke: #dde2e8 } polyline { fill: none; stroke: #2166ac; stroke-width: 2 }
circle { fill: #2166ac } .map circle { fill-opacity: .35 } circle:hover { fill: #d6604d; fill-opacity: 1 }
"""


def place_in(folder: AnyPath) -> AnyPath:
    """`report.html`, with a number in its name if the user has a page of that name."""
    paths = (folder / f"report{f'-{number}' * (number > 1)}.html" for number in itertools.count(1))
    return next(
        path for path in paths if not path.exists() or (path.is_file() and _TITLE.search(path.read_bytes()))
    )


def write_report(model: Trained, path: AnyPath, test: Metrics | None = None) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_text(render(model, test), encoding="utf-8")
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}. Choose a writable path.") from error


def render(model: Trained, test: Metrics | None = None) -> str:
    title = f"{model.config.model} embeddings of {model.entity_count:,} entities"
    losses = {epoch.epoch: epoch.loss for epoch in model.history}
    mrrs = {epoch.epoch: epoch.mrr for epoch in model.history if epoch.mrr is not None}
    seconds = sum(epoch.seconds for epoch in model.history)
    run = {"relations": len(model.relation_names), **model.run, "training_seconds": seconds}
    facts = _section("Run", _table(run)) + (_section("Test", _table(test.figures())) if test else "")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{escape(title)}</title><style>{_STYLE}</style></head><body>
<h1>{escape(title)}</h1>
<div class="pair">{_section("Loss", _curve(losses, "No epoch was trained."))}
{_section("Validation MRR", _curve(mrrs, "This run had no validation edges."))}</div>
{_test_details(test) if test else ""}{_section("Map", _map(model))}
<div class="pair"><section>{facts}</section>
{_section("Settings", _table(dataclasses.asdict(model.config)))}</div>
</body></html>
"""


def _section(heading: str, body: str) -> str:
    return f"<section><h2>{heading}</h2>{body}</section>"


def _table(values: Mapping[str, Any]) -> str:
    def shown(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, float) else escape(str(value))

    given = {name: value for name, value in values.items() if value is not None}
    rows = (f"<tr><td>{escape(name)}</td><td>{shown(value)}</td></tr>" for name, value in given.items())
    return f"<table>{''.join(rows)}</table>"


def _test_details(test: Metrics) -> str:
    def figures(sides: Mapping[str, Breakdown]) -> list[str]:
        pairs = ((sides[side].mrr, sides[side].hits[10]) for side in SIDES)
        return [f"{sides['tail'].edges:,}", *(f"{value:.3f}" for pair in pairs for value in pair)]

    groups = [("All relations", test.by_side), *itertools.islice(test.by_relation.items(), _MOST_RELATIONS)]
    headings = [
        "Relation",
        "Edges",
        *(f"{side.title()} {name}" for side in SIDES for name in ("MRR", "Hits@10")),
    ]
    results = _grid(headings, ([name, *figures(sides)] for name, sides in groups if sides))
    if len(test.by_relation) > _MOST_RELATIONS:
        results += (
            f"<p>These are the {_MOST_RELATIONS} most frequent of {len(test.by_relation):,} relations.</p>"
        )
    rows = ([*sample[:3], f"{sample.rank:,.10g}", ", ".join(sample.best)] for sample in test.samples)
    samples = "<p>Test edges drawn at random. An edge's other true tails are left out.</p>"
    samples += _grid(["Head", "Relation", "True tail", "Its rank", "Best tails"], rows)
    return _section("Results by relation", results) + _section("Sample predictions", samples)


def _grid(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell[:300])}</{tag}>' for cell in cells)}</tr>"

    body = line("th", headings) + "".join(line("td", row) for row in rows)
    return f'<div class="grid"><table>{body}</table></div>'


def _curve(by_epoch: Mapping[int, float], otherwise: str) -> str:
    if not by_epoch:
        return f"<p>{otherwise}</p>"
    epochs, values = list(by_epoch), list(by_epoch.values())
    xs, ys = _scaled(epochs, 50, 430), _scaled(values, 200, 10)
    levels = np.unique(np.linspace(min(values), max(values), 5))
    marks = [
        f'<line x1="50" x2="430" y1="{y:.1f}" y2="{y:.1f}"/>'
        f'<text x="44" y="{y + 4:.1f}" text-anchor="end">{level:.3g}</text>'
        for level, y in zip(levels, _scaled(levels, 200, 10), strict=True)
    ]
    for at in np.unique(np.linspace(0, len(epochs) - 1, 6).round().astype(int)):
        marks.append(f'<text x="{xs[at]:.1f}" y="218" text-anchor="middle">{epochs[at]}</text>')
    marks.append('<text x="240" y="234" text-anchor="middle">epoch</text>')
    marks.append(f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))}"/>')
    marks += map(_dot, xs, ys, (f"epoch {epoch}: {value:.4g}" for epoch, value in by_epoch.items()))
    return f'<svg viewBox="0 0 440 240" role="img">{"".join(marks)}</svg>'


def _map(model: Trained) -> str:
    count, (names, vectors) = model.entity_count, model.sample(_MAP_POINTS)
    points = _principal_plane(vectors.cpu().double())
    xs, ys = _scaled(points[:, 0], 10, 800), _scaled(points[:, 1], 550, 14)
    marks = list(map(_dot, xs, ys, names))
    # At most one label in each cell of a grid, and none in the cells beside it, so that labels never overlap.
    taken: set[tuple[int, int]] = set()
    for x, y, name in zip(xs, ys, names, strict=True):
        column, row = int(x / 900 * _MAP_LABELS[0]), int(y / 560 * _MAP_LABELS[1])
        if not any((column + i, row + j) in taken for i in (-1, 0, 1) for j in (-1, 0, 1)):
            taken.add((column, row))
            label = name if len(name) <= 20 else name[:19] + "…"
            marks.append(f'<text x="{x + 5:.1f}" y="{y + 4:.1f}">{escape(label)}</text>')
    return (
        f"<p>The directions of {len(names):,} of {count:,} entities, on their first two principal "
        "components. Point at a dot for its name.</p>"
        f'<svg class="map" viewBox="0 0 920 560" role="img">{"".join(marks)}</svg>'
    )


def _principal_plane(vectors_ED: torch.Tensor) -> np.ndarray:
    directions_ED = torch.nn.functional.normalize(vectors_ED, dim=1)
    directions_ED -= directions_ED.mean(0)
    axes_D2 = torch.linalg.eigh(directions_ED.T @ directions_ED).eigenvectors[:, -2:].flip(1)
    return torch.nn.functional.pad(directions_ED @ axes_D2, (0, 2 - axes_D2.shape[1])).numpy()


def _dot(x: float, y: float, title: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3"><title>{escape(title[:300])}</title></circle>'


def _scaled(values: Sequence[float] | np.ndarray, start: float, stop: float) -> np.ndarray:
    values = np.asarray(values, dtype=float)
    span = np.ptp(values)
    return start + (stop - start) * ((values - values.min()) / span if span else np.full(len(values), 0.5))
