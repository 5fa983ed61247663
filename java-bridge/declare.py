"""`make declarations`: tells the jar of the algorithms, from Python's signatures and docstrings."""

from __future__ import annotations

import dataclasses
import html
import inspect
import json
import re
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flink_gpu import embeddings, graph, linalg, recommend
from flink_gpu.compute.fitting.settings import help_of
from flink_gpu.worker.serving.algorithms import ALGORITHMS
from flink_gpu.worker.serving.declaring import Algorithm

MAIN = Path(__file__).parent / "src" / "main"
# These algorithms also take the arguments of a Python function, with its defaults and its help.
_PUBLIC: dict[str, Callable[..., Any]] = {
    "als": recommend.als,
    "bfs": graph.bfs,
    "connected_components": graph.connected_components,
    "evaluate_embeddings": embeddings.Model.evaluate,
    "evaluate_recommender": recommend.Model.evaluate,
    "kmeans": linalg.kmeans,
    "lstsq": linalg.Matrix.lstsq,
    "pagerank": graph.pagerank,
    "pca": linalg.Matrix.pca,
    "shortest_paths": graph.shortest_paths,
    "svd": linalg.Matrix.svd,
    "train_embeddings": embeddings.train,
    "train_recommender": recommend.train,
    "two_tower": recommend.two_tower,
}
# The input and the output are no settings, and the others show progress on a Python client.
_NO_SETTINGS = ("output", "progress", "on_log")
_COMMON_HELP = {
    "workers": "The number of ranks. Unset, one for each GPU, up to the parallelism.",
    "device": "auto, cpu, cuda or cuda:N. Unset, the option `gpu.device`.",
}
# By how a Python annotation begins: a kind of `Setting.java`, and the parameters of its Java methods.
_KINDS = {
    "int": ("integer", ["long value"]),
    "float": ("number", ["double value"]),
    "bool": ("flag", ["boolean value"]),
    "str": ("text", ["String value"]),
    "tuple": ("widths", ["int... value"]),
    "Sequence[int": ("widths", ["int... value"]),
    "Side": ("columns", ["String... value"]),
    "Any": ("value", ["String value", "long value", "double value", "boolean value"]),
    "Ids": ("ids", ["String... value", "long... value"]),
    "Location": ("folder", ["String value"]),
    "ArrayLike": ("matrix", ["double[][] value"]),
    "Table": ("table", ["Table value"]),
    "Sequence[Table": ("tables", ["Table... value"]),
    "Sequence[Edges": ("tables", ["Table... value"]),
    "Sequence[Sequence": ("groups", ["String[]... value"]),
    "Sequence[str": ("columns", ["String... value"]),
    "list[str": ("columns", ["String... value"]),
}
_PARAMETERS = dict(_KINDS.values())
_RESULTS = {"table": "ResultTable", "model": "TrainedModel", "trained": "Figures"}
_CLASS_NAMES = {"kmeans": "KMeans", "pagerank": "PageRank"}


def help_in(documented: object) -> dict[str, str]:
    """The entries under `Args:`, by name."""
    section = (inspect.getdoc(documented) or "").partition("Args:\n")[2]
    entries = re.findall(r"^    (\w[\w, ]*): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for names, text in entries for name in names.split(", ")}


def siblings_help(function: Callable[..., Any]) -> dict[str, str]:
    """What the functions beside it say of an argument. The first to explain it counts."""
    module = sys.modules[function.__module__]
    owner = (
        getattr(module, function.__qualname__.partition(".")[0]) if "." in function.__qualname__ else module
    )
    found: dict[str, str] = {}
    for sibling in vars(owner).values():
        if getattr(sibling, "__module__", None) == function.__module__:
            found = help_in(sibling) | found
    return found | help_in(module)


def _any_gang(table: Any, *, workers: int | None = None, device: str | None = None) -> None:
    """Stands for the function of an algorithm that has none."""


def declare(name: str, algorithm: Algorithm) -> dict[str, Any]:
    public = _PUBLIC.get(name, _any_gang)
    texts = _COMMON_HELP | siblings_help(algorithm.run) | siblings_help(public)
    texts |= help_in(public) | help_in(algorithm.run)
    settings, defaults = {}, dict(algorithm.fixed)
    for function in (public, algorithm.run):
        _, *parameters = inspect.signature(function).parameters.values()
        if algorithm.output == "trained" and function is _PUBLIC.get(
            name
        ):  # After the model comes the input.
            del parameters[0]
        for each in parameters:
            if each.kind is each.VAR_KEYWORD or each.name in (*_NO_SETTINGS, *algorithm.leaves_out):
                continue
            is_required = each.default is each.empty and not each.annotation.endswith("None")
            default = None if each.default is each.empty else each.default
            settings[each.name] = setting(each.name, each.annotation, default, texts[each.name], is_required)
            if not is_required and settings[each.name]["kind"] not in ("table", "tables"):
                defaults[each.name] = default
    for each in dataclasses.fields(algorithm.config) if algorithm.config else ():
        kind = each.metadata["kind"].__name__
        if each.name not in algorithm.leaves_out:
            settings.setdefault(each.name, setting(each.name, kind, each.default, help_of(each)))
    return {
        "name": name,
        "help": (inspect.getdoc(algorithm.run) or "").partition("\n")[0],
        "output": algorithm.output,
        "defaults": defaults,
        "settings": list(settings.values()),
    }


def setting(name: str, annotation: str, default: Any, text: str, is_required: bool = False) -> dict[str, Any]:
    kind = next(kind for start, (kind, _) in _KINDS.items() if annotation.startswith(start))
    shown = ", ".join(map(str, default)) if isinstance(default, tuple) else str(default)
    extras = {"required": True} if is_required else {}
    if default not in (None, ()):
        extras = {"default": shown.lower() if isinstance(default, bool) else shown}
    return {"name": name, "kind": kind, **extras, "help": text.replace('`"', "").replace('"`', "")}


def camel(name: str) -> str:
    return re.sub(r"_(\w)", lambda found: found[1].upper(), name)


def javadoc(text: str, indent: str) -> str:
    text = re.sub(r"`([^`]*)`", r"{@code \1}", html.escape(text, quote=False))
    if len(line := f"{indent}/** {text} */") <= 100:
        return line
    lines = [f"{indent} * {line}" for line in textwrap.wrap(text, 97 - len(indent))]
    return "\n".join([f"{indent}/**", *lines, f"{indent} */"])


def java_of(algorithm: dict[str, Any]) -> str:
    name, result = algorithm["name"], _RESULTS[algorithm["output"]]
    settings = _CLASS_NAMES.get(name, camel(f"_{name}"))
    target = "output" if algorithm["output"] == "table" else "folder"
    run = f'run("{name}", input, {target}, settings)'
    lines = [
        javadoc(algorithm["help"], "  "),
        f"  public {result} {camel(name)}(Table input, String {target}, {settings} settings)",
        "      throws InterruptedException {",
        f"    return new {result}({run if result == 'Figures' else f'(Gpu) this, {target}, {run}'});",
        "  }\n",
        f"  /** The settings of {{@link #{camel(name)}}}. */",
        f"  public static final class {settings} extends Settings<{settings}> {{",
    ]
    required = [each for each in algorithm["settings"] if each.get("required")]
    assert len(required) <= 1, "Several required settings would need a constructor of several."
    lines.append(f"    {'private' if required else 'public'} {settings}() {{ super({settings}::new); }}")
    for each in algorithm["settings"]:
        for parameter in _PARAMETERS[each["kind"]]:
            value = "List.of(value)" if each["kind"] == "tables" else "value"
            change = f'with("{each["name"]}", {value})'
            unset = f" Unset, {each['default']}." if "default" in each else ""
            lines += ["", javadoc(each["help"] + unset, "    ")]
            method = f"{settings} {camel(each['name'])}({parameter})"
            lines.append(
                f"    public static {method} {{ return new {settings}().{change}; }}"
                if each in required
                else f"    public {method} {{ return {change}; }}"
            )
    return "\n".join([*lines, "  }"])


def files() -> dict[Path, str]:
    declared = [declare(name, algorithm) for name, algorithm in sorted(ALGORITHMS.items())]
    methods = "\n\n".join(map(java_of, declared))
    java = f"""// Written by `make declarations`, from flink_gpu/worker/serving/algorithms. Do not edit.
package org.flinkgpu.api;

import java.util.List;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.table.api.Table;

/**
 * The algorithms of {{@link Gpu}}. Each runs now, on a table that ends. An {{@code output}} names a
 * persisted table, and a {{@code folder}} a model's.
 */
public abstract class Algorithms {{
  Algorithms() {{}}

  abstract JsonNode run(String algorithm, Table input, String output, Settings<?> settings)
      throws InterruptedException;

{methods}
}}
"""
    # A line for each setting, so that a change shows as one.
    lines = json.dumps(declared, ensure_ascii=False).replace('{"name": ', '\n{"name": ')
    return {
        MAIN / "resources" / "org" / "flinkgpu" / "algorithms.json": re.sub(r" +\n", "\n", lines) + "\n",
        MAIN / "java" / "org" / "flinkgpu" / "api" / "Algorithms.java": java,
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, "utf-8")
