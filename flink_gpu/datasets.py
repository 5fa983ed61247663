"""Public benchmark graphs, downloaded once and checked against their checksums.

    files = gpu.datasets.download("fb15k-237")
    edges = gpu.read_edges(t_env, files.train)

The data belongs to its authors, named in `DATASETS`. Check their terms before passing it on.
"""

from __future__ import annotations

import hashlib
import io
import os
import shutil
import tarfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from flink_gpu.errors import DataError, StorageError, UsageError
from flink_gpu.storage.downloads import MOST_BYTES, fetch
from flink_gpu.storage.replacing import file_digest, replacing
from flink_gpu.storage.user_cache import cache_folder

__all__ = ["DATASETS", "Dataset", "Files", "download"]


class Files(NamedTuple):
    """Files of tab-separated head, relation and tail."""

    train: Path
    valid: Path
    test: Path


@dataclass(frozen=True, kw_only=True)
class Dataset:
    credit: str
    base_url: str
    archive: str | None
    """The .tar.gz under `base_url` that holds train.txt, valid.txt and test.txt, unless they lie there."""
    sha256: Mapping[str, str]
    """Each split's checksum, with either its original line ends or LF."""


_CONVE = "https://raw.githubusercontent.com/TimDettmers/ConvE/f3c0eb286025410fa5b4c04696c918264163d0ca"
DATASETS = {
    "fb15k": Dataset(
        credit="Bordes, Usunier, Garcia-Duran, Weston and Yakhnenko (2013), from Freebase",
        base_url="https://raw.githubusercontent.com/idirlab/kgcompletion/"
        "ee7304c6892d7ecc10d0e23a2d84371568fc5edf/RotatE/data/FB15k",
        archive=None,
        sha256={
            "train": "f9cdfd2685f6483bd3a499d433919b15d62f0715c6cf18b2ca30c2aa5c47a704",
            "valid": "471929cde9cf74b1caa8348c2b601c8010d6b2f2a56bae49b4ebfd14c9bce855",
            "test": "5b60b4de325482c3368e22d0b7452d465b09a610fea0ce3768d8b1e8b5a7e42a",
        },
    ),
    "fb15k-237": Dataset(
        credit="Toutanova and Chen (2015), from FB15k",
        base_url=_CONVE,
        archive="FB15k-237.tar.gz",
        sha256={
            "train": "61099230e4439f90885ca9767739e31e8e32f54736fa1c35952b27997bc7c08a",
            "valid": "749cbe9d923bac7b9354da5614ecfed2e0220256d442c3e04a6b303db1f273d9",
            "test": "e2e35e8e6113de220140b6f44dc71a5207b0fc6872d575e874aefe13259b655b",
        },
    ),
    "wn18rr": Dataset(
        credit="Dettmers, Minervini, Stenetorp and Riedel (2018), from WordNet",
        base_url=_CONVE,
        archive="WN18RR.tar.gz",
        sha256={
            "train": "038612e783c215ee5f3ca9fbfca27b8d0739be1028fe4ee7c174aecf0b83d5df",
            "valid": "453ce7202afa58094a04d2b1560ee2b02660f1c260b32ce6651c8ccedd1028ab",
            "test": "0383bceaaa1096cf3c03ec021ed0048068e2355dbfc0239b292cefdac821cec5",
        },
    ),
}


def download(name: str, folder: str | os.PathLike[str] | None = None, *, mirror: str | None = None) -> Files:
    """Return the files of "fb15k", "fb15k-237" or "wn18rr", fetching those that are missing or damaged.

    They are kept in `folder`/`name`; `folder` defaults to flink-gpu/datasets in the user's cache.
    `mirror` is a URL that replaces the data set's `base_url`.
    """
    key = name.lower()
    if key not in DATASETS:
        raise UsageError(f"Unknown data set {name!r}. Choose one of: {', '.join(DATASETS)}.")
    dataset = DATASETS[key]
    home = Path(folder or cache_folder("datasets")).expanduser().absolute() / key
    files = Files(*(home / f"{split}.tsv" for split in Files._fields))
    fetched: dict[str, bytes] = {}
    for split, path in files._asdict().items():
        if path.is_file() and _matches(path.read_bytes(), dataset.sha256[split]):
            continue
        url = f"{(mirror or dataset.base_url).rstrip('/')}/{dataset.archive or f'{split}.txt'}"
        if url not in fetched:
            fetched = {url: fetch(url, "Check the network, or pass a mirror.")}
        text = _member(fetched[url], f"{split}.txt", url) if dataset.archive else fetched[url]
        if not _matches(text, dataset.sha256[split]):
            raise DataError(
                f"The {split} split from {url} fails its checksum, and was not kept. "
                "Try again, or pass another mirror."
            )
        _store(path, text)
    return files


def _matches(text: bytes, sha256: str) -> bool:
    return any(hashlib.sha256(form).hexdigest() == sha256 for form in (text, text.replace(b"\r\n", b"\n")))


def _member(archive: bytes, name: str, url: str) -> bytes:
    """Read one file into memory. Nothing is extracted, so no path in the archive reaches the disk."""
    try:
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            for member in tar:
                if member.isfile() and PurePosixPath(member.name).name == name:
                    file = tar.extractfile(member)
                    assert file is not None
                    return file.read(MOST_BYTES)
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise DataError(f"{url} is not a whole archive. Try again, or pass another mirror.") from error
    raise DataError(f"{url} holds no {name}. Pass another mirror.")


def _store(path: Path, text: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file():  # It fails its checksum, which may be because the user has edited it.
            shutil.copy2(path, path.with_name(f"{path.name}.{file_digest(path)[:8]}.old"))
        with replacing(path) as partial:
            partial.write_bytes(text)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}. Pass a writable folder.") from error
