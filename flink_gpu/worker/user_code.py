"""Making the user's modules importable in a worker, and knowing when they have been edited."""

from __future__ import annotations

import importlib
import io
import sys
import sysconfig
import threading
import zipfile
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

_ARCHIVES = (".zip", ".egg", ".whl")
_installing = threading.Lock()


def install(archive: bytes, paths: Sequence[str], folder: Path) -> None:
    """Unpack `python.files` into `folder`, and add them and the client's `paths` to the import path.

    A worker only ever sees one version of both, since they are part of its key.
    """
    with _installing:
        if archive and not folder.exists():
            zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
            entries = sorted(folder.glob("*/*"), key=lambda entry: int(entry.parent.name))
            sys.path[:0] = [str(root) for entry in entries for root in _import_roots(entry)]
        sys.path += [path for path in paths if path not in sys.path]
        importlib.invalidate_caches()


def _import_roots(entry: Path) -> list[Path]:
    """As in PyFlink, an entry is either a package or a folder of modules."""
    if entry.is_dir():
        return [entry.parent] if (entry / "__init__.py").exists() else [entry, entry.parent]
    return [entry] if entry.suffix in _ARCHIVES else [entry.parent]


def loaded_files() -> list[str]:
    """The files whose change would make this process stale: of installed packages, only the first."""
    return _files_of(tuple(sys.modules))


@lru_cache(maxsize=1)
def _files_of(modules: tuple[str, ...]) -> list[str]:
    standard = sysconfig.get_path("stdlib")
    files = []
    for name in modules:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not file.startswith("/"):
            continue
        if "." not in name if "-packages/" in file else not file.startswith(standard):
            files.append(file)
    return files


def is_users(module: str) -> bool:
    """Whether an imported module is neither Python's, an installed package's nor this package's."""
    file = str(getattr(sys.modules.get(module), "__dict__", {}).get("__file__"))
    known = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}/")
    return file.startswith("/") and "-packages/" not in file and not file.startswith(known)
