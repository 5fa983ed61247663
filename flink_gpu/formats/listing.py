"""Finding the files that a path, a glob or a URI names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from urllib.parse import unquote

from flink_gpu.errors import StorageError, UsageError
from flink_gpu.formats.files import File
from flink_gpu.storage.paths import INCOMPLETE, AnyPath, Location, for_each, locate, real_name

Paths = Location | Sequence[Location]

_HIDDEN = re.compile(r"\.|_[^=]*$")  # `_key=value` is a folder like any other
_TABLE_FORMATS = {"_delta_log": "Delta", "metadata/*.metadata.json*": "Iceberg", "schema/schema-0": "Paimon"}


def find_files(path: Paths, *, checksums: bool = True) -> list[File]:
    """The files under each file, folder or glob, each once, with numbers in names sorted by value."""
    entries = path if isinstance(path, Sequence) and not isinstance(path, str) else [path]
    if not entries or "" in entries:
        raise UsageError("The path is empty. Name a file, a folder or a glob.")
    unique: dict[str, File] = {}
    for file in (file for entry in entries for file in _expand(locate(entry))):
        # A link such as `latest` hides the keys of the folder that it names.
        if len(file.keys) > len(unique.setdefault(name := real_name(file.source), file).keys):
            unique[name] = file
    files = list(unique.values())
    return for_each(files, lambda f: replace(f, checksum=f.checksum_of_ends())) if checksums else files


def _expand(entry: AnyPath) -> list[File]:
    top, patterns = entry, list[str]()
    try:
        while re.search(r"[*?\[]", str(top)) and not top.exists():
            top, patterns = top.parent, [top.name, *patterns]
        if not patterns and not top.exists():
            raise UsageError(f"{entry} does not exist.")
        table = top  # which a partition's folder may be part of
        while re.fullmatch(r"data|bucket-\d+|.+=.*", table.name) and top.is_dir():
            _check_plain(table := table.parent)
        files = for_each(list(_matches(top, patterns, ())), lambda path: _file(path, top))
    except OSError as error:
        raise StorageError(f"{error.filename} cannot be listed: {error.strerror}.") from None
    if not files:
        raise UsageError(f"{entry} matches no files (names that start with . or _ are skipped).")
    return sorted(files, key=lambda file: re.sub(r"[0-9]+", lambda number: number[0].zfill(40), file.path))


def _matches(at: AnyPath, patterns: list[str], above: tuple[str, ...]) -> Iterator[AnyPath]:
    """The files that `patterns`, one for each level, match below `at`. No pattern matches all."""
    pattern, *rest = patterns or ["**"]
    if not at.is_dir():
        yield from [at] if pattern == "**" and not rest else []
    elif real_name(at) not in above:  # else a link to a folder that holds it
        _check_plain(at, entries := list[AnyPath](at.iterdir()))
        yield from _matches(at, rest, above) if pattern == "**" and rest else []
        for entry in entries:
            if fnmatchcase(entry.name, pattern) and (pattern[0] in "._" or not _HIDDEN.match(entry.name)):
                yield from _matches(entry, patterns if pattern == "**" else rest, (*above, real_name(at)))


def _check_plain(folder: AnyPath, entries: Sequence[AnyPath] | None = None) -> None:
    """Refuses a folder whose files are not simply its rows."""
    if INCOMPLETE in (names := {entry.name for entry in entries or folder.iterdir()}):
        raise StorageError(f"{folder} is half written. Wait for its writer, or write it again.")
    for sign, name in _TABLE_FORMATS.items():
        inner, _, pattern = sign.partition("/")
        if inner in names and (not pattern or any((folder / inner).glob(pattern))):
            problem = f"{folder} is a table in {name}'s format, whose files also hold deleted rows."
            raise UsageError(f"{problem} Read it through Flink's {name} connector.")


def _file(path: AnyPath, top: AnyPath) -> File:
    if not path.is_file():
        raise UsageError(f"{path} is a pipe, a device or a broken link. Save its data to a file.")
    pairs = (name.split("=", 1) for name in str(path)[len(str(top)) :].split("/")[:-1] if "=" in name[1:])
    keys = {unquote(key): None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for key, v in pairs}
    return File(path, (status := path.stat()).st_size, status.st_mtime_ns, keys)
