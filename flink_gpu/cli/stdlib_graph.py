"""The demo's graph: the modules and classes of Python's standard library, parsed from its source files."""

from __future__ import annotations

import ast
import builtins
import os
import sysconfig
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from flink_gpu.errors import SetupError

Edge = tuple[str, str, str]

# Tests, applications, generated tables, and code that is not the library's own.
_SKIPPED = {
    *("test", "tests", "idlelib", "lib2to3", "turtledemo", "encodings", "pydoc_data"),
    *("site-packages", "dist-packages", "__pycache__"),
}


def standard_library_edges(root: Path | None = None) -> list[Edge]:
    """Edges of the relations imports, contains, defines, inherits and has_method, in sorted order."""
    root = root or Path(sysconfig.get_path("stdlib"))
    edges = {edge for path in _sources(root) for edge in _module_edges(path, root)}
    if not edges:
        raise SetupError(f"There is no Python source in {root}. Give the demo a graph with --edges FILE.")
    # A method that one class alone has, or nearly all, says nothing about which classes are alike.
    classes_with = Counter(tail for _, relation, tail in edges if relation == "has_method")
    return sorted(
        (head, relation, tail)
        for head, relation, tail in edges
        if head != tail and (relation != "has_method" or (classes_with[tail] > 1 and tail != "__init__()"))
    )


def _sources(root: Path) -> Iterator[Path]:
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in _SKIPPED and name.isidentifier()]
        yield from (Path(folder, name) for name in files if name.endswith(".py"))


def _module_edges(path: Path, root: Path) -> Iterator[Edge]:
    package = path.relative_to(root).parts[:-1]
    module = ".".join(package if path.stem == "__init__" else (*package, path.stem))
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = list(_statements(ast.parse(path.read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return
    if "." in module:
        yield module.rpartition(".")[0], "contains", module

    full_names: dict[str, str] = {}
    for node in statements:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield module, "imports", alias.name
                if alias.asname:
                    full_names[alias.asname] = alias.name
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) + 1 - node.level] if node.level else ()
            origin = ".".join(filter(None, (*parents, node.module)))
            for alias in node.names:
                name = full_names[alias.asname or alias.name] = f"{origin}.{alias.name}"
                is_module = root.joinpath(*name.split(".")).with_suffix(".py").exists()
                yield module, "imports", name if is_module else origin
        elif isinstance(node, ast.ClassDef):
            name = f"{module}.{node.name}"
            yield module, "defines", name
            for base in node.bases:
                first, dot, rest = ast.unparse(base).partition(".")
                if first in full_names or hasattr(builtins, first) or rest.replace(".", "").isidentifier():
                    yield name, "inherits", full_names.get(first, first) + dot + rest
            for member in node.body:
                if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                    yield name, "has_method", f"{member.name}()"
            full_names[node.name] = name


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Every statement in source order. `ast.walk` would also visit every expression."""
    for field in ("body", "handlers", "orelse", "finalbody"):
        for child in getattr(node, field, ()):
            yield child
            yield from _statements(child)
