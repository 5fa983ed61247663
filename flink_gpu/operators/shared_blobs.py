"""Large blobs in the persist folder, where a cluster's workers find them for one job after another."""

from __future__ import annotations

import atexit
import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from flink_gpu.storage.block_store import BlockStore
from flink_gpu.storage.cleanup import collect_table
from flink_gpu.storage.leases import Lease
from flink_gpu.worker.blob_copies import BLOB_FILE, SharedBlob

_KEPT = 4


@dataclass
class _HeldBlob:
    lease: Lease
    blob: SharedBlob
    jobs: int = 0

    def remove(self) -> None:
        self.lease.release()
        collect_table(BlockStore(self.blob["root"]), None)


_uploads: OrderedDict[tuple[str, str], _HeldBlob] = OrderedDict()
_uploading = threading.Lock()


@contextmanager
def supplying(requests: Any, store: BlockStore | None) -> Iterator[Callable[[], None]]:
    """A function that answers a job's Java `BlobRequests`, if it has any. The blobs outlast the block."""
    used: list[_HeldBlob] = []

    def serve() -> None:
        if store is not None and requests is not None and (wanted := requests.wanted()) is not None:
            places = {}
            for digest, file in json.loads(wanted).items():
                used.append(_take(store, digest, file))
                places[digest] = used[-1].blob
            requests.answer(json.dumps(places))

    try:
        yield serve
    finally:
        for upload in used:
            _give_back(upload)


def _take(store: BlockStore, digest: str, file: str) -> _HeldBlob:
    key = store.root, digest
    with _uploading:
        if key in _uploads and not store.folder(_uploads[key].lease.generation).has(BLOB_FILE):
            _uploads.pop(key).remove()
        if key not in _uploads:
            _uploads[key] = _upload(store, file)
        _uploads.move_to_end(key)
        _uploads[key].jobs += 1
        return _uploads[key]


def _give_back(upload: _HeldBlob) -> None:
    with _uploading:
        upload.jobs -= 1
        for key in [key for key in list(_uploads)[:-_KEPT] if not _uploads[key].jobs]:
            _uploads.pop(key).remove()


def _upload(store: BlockStore, file: str) -> _HeldBlob:
    with pa.memory_map(file) as mapped:
        contents = mapped.read_buffer()
    checksum, lease = hashlib.sha256(contents).hexdigest(), store.begin()
    blob = SharedBlob(root=store.root, generation=lease.generation, bytes=contents.size, sha256=checksum)
    upload = _HeldBlob(lease, blob)
    try:
        store.folder(lease.generation).write(BLOB_FILE, contents)
    except BaseException:
        upload.remove()
        raise
    return upload


@atexit.register
def _remove_all() -> None:
    while _uploads:
        _uploads.popitem()[1].remove()
