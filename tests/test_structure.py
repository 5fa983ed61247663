"""Rules of the package's own shape that import-linter cannot state."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from importlib import metadata
from pathlib import Path
from pkgutil import resolve_name

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]
TREES = {
    str(path.relative_to(ROOT / "flink_gpu")): ast.parse(path.read_text())
    for path in (ROOT / "flink_gpu").rglob("*.py")
}
INTERNALS = {"torch": "distributed/torch_internals.py", "apache-flink": "operators/pyflink_internals.py"}
# Python's own: those of named tuples, and of `os` and `sys`.
STANDARD = {"_asdict", "_fields", "_replace", "_exit", "_current_frames"}
# The same thing, once for embeddings and once for recommenders.
FOR_EACH_KIND_OF_MODEL = {"Epoch", "Metrics", "Model", "Stepper", "TrainingConfig"}


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for file, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(file)
    assert {name for name, files in homes.items() if len(files) > 1} == FOR_EACH_KIND_OF_MODEL


def test_a_librarys_private_names_stay_in_its_one_module():
    strays = []
    own = {file: set(defined_names(tree)) for file, tree in TREES.items() if file not in INTERNALS.values()}
    anywhere = set().union(STANDARD, *own.values())
    for file in own:
        for node in ast.walk(TREES[file]):
            if isinstance(node, ast.Attribute) and node.attr not in anywhere:
                names = [node.attr]
            else:
                names = [alias.name for alias in node.names] if isinstance(node, ast.ImportFrom) else []
            strays += [(file, name) for name in names if re.fullmatch(r"_[a-zA-Z]\w*", name)]
    assert strays == []


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr if getattr(node.value, "id", None) == "self" else ""


@pytest.mark.parametrize("library", INTERNALS)
def test_the_upper_bound_is_the_version_that_these_tests_run_on(library):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    allowed = next(each for each in map(Requirement, listed) if each.name == library).specifier
    (bound,) = (Version(part.version) for part in allowed if part.operator == "<")
    installed = Version(metadata.version(library))
    assert allowed.contains(installed)
    if (installed.major, installed.minor + 1) != bound.release:
        pytest.skip(f"{library} {installed} is older than the newest that is supported")


def test_every_function_that_java_names_exists():
    java = "".join(path.read_text() for path in (ROOT / "java-bridge/src/main").rglob("*.java"))
    names = set(re.findall(r'"(flink_gpu\.[\w.]+:\w+)"', java))
    names |= {f"flink_gpu.worker.serving.{name}" for name in re.findall(r'"([a-z]+:[A-Z]\w+)"', java)}
    assert len(names) >= 10 and all(callable(resolve_name(name)) for name in names)


def test_a_client_that_trains_nothing_loads_neither_beam_nor_torch():
    program = """
import sys, flink_gpu as gpu
gpu.environment, gpu.map_batches, gpu.udf, gpu.persist, gpu.linalg.knn, gpu.graph.bfs, gpu.recommend.als
print([name for name in ("apache_beam", "torch") if name in sys.modules])"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
