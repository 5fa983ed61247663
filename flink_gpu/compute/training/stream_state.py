"""The ranks' state as Flink's checkpoints hold it.

A rank's file has the length of a JSON header in eight bytes, that header, and then safetensors files. Equal
values of several ranks are stored by the first. A restored subtask is given any of the ranks' files, end to
end.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from flink_gpu.compute.training import state
from flink_gpu.compute.training.checkpoints import Checkpoint
from flink_gpu.distributed.collectives import Group
from flink_gpu.errors import StorageError, UsageError

_FORMAT, _VERSION = "flink-gpu stream state", 1
_LENGTH_BYTES = 8
_SENT_AT_ONCE = 64 << 20


class _Stored(NamedTuple):
    """Where a value lies in the file of the rank that holds it."""

    digest: str
    start: int
    size: int


def save(file: Path, group: Group, values: Mapping[str, Any]) -> None:
    """Every rank must call this."""
    contents = {name: state.encode(name, value) for name, value in values.items()}
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    earlier = {
        digest for lower in group.all_gather_objects(digests)[: group.rank] for digest in lower.values()
    }
    own = {digest: contents[name] for name, digest in digests.items() if digest not in earlier}
    header = {
        "format": _FORMAT,
        "version": _VERSION,
        "rank": group.rank,
        "ranks": group.size,
        "values": digests,
    }
    text = json.dumps(header | {"files": {digest: len(content) for digest, content in own.items()}}).encode()
    try:
        with file.open("wb") as stored:
            stored.writelines([len(text).to_bytes(_LENGTH_BYTES), text, *own.values()])
    except OSError as error:
        raise StorageError(
            f"Cannot write the model's state to {file.parent}: {error.strerror}. Set io.tmp.dirs to a "
            "larger disk."
        ) from None


def restore(file: Path, group: Group, folder: Path) -> Checkpoint | None:
    """Gather what this rank needs into `folder`; None for a new job. Every rank must call this."""
    held = group.all_gather_objects(list(_parse(file)))
    headers = sorted((header for own in held for header, _ in own), key=lambda header: header["rank"])
    if not headers:
        return None
    if [header["rank"] for header in headers] != list(range(headers[0]["ranks"])):
        raise UsageError("The checkpoint lacks the state of some workers. Resume from another one.")
    ranks = [header["values"] for header in headers]
    for holder, own in enumerate(held):
        for stored in (stored for _, files in own for stored in files):
            needers = {
                r for r in range(group.size) if len(ranks) != group.size or stored.digest in ranks[r].values()
            }
            if needers != {holder} or group.rank == holder:
                target = folder / f"{stored.digest}.safetensors" if group.rank in needers else None
                _hand_over(file, stored, target, holder, None if needers == {holder} else group)
    return Checkpoint(folder, ranks)


def _parse(file: Path) -> Iterator[tuple[dict[str, Any], list[_Stored]]]:
    with file.open("rb") as states:
        while length := states.read(_LENGTH_BYTES):
            header, files = json.loads(states.read(int.from_bytes(length))), []
            if header["version"] > _VERSION:
                raise UsageError("A later release of flink-gpu wrote this checkpoint. Upgrade flink-gpu.")
            for digest, size in header["files"].items():
                files.append(_Stored(digest, states.seek(size, 1) - size, size))
            yield header, files


def _hand_over(file: Path, stored: _Stored, target: Path | None, holder: int, group: Group | None) -> None:
    """Without a `group`, only the holder takes part."""
    for start in range(0, stored.size, _SENT_AT_ONCE):
        count = min(_SENT_AT_ONCE, stored.size - start)
        is_here = group is None or group.rank == holder
        part = (
            np.fromfile(file, np.uint8, count, offset=stored.start + start)
            if is_here
            else np.empty(count, np.uint8)
        )
        if group is not None:
            group.broadcast(torch.from_numpy(part), holder)
        if target is not None:
            with target.open("ab") as copy:
                copy.write(part.data)
