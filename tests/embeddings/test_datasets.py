import dataclasses
import functools
import gzip
import hashlib
import http.server
import io
import tarfile
import threading

import pytest

from flink_gpu import datasets
from flink_gpu.errors import DataError, StorageError, UsageError

TEXTS = {split: f"a\tr\t{split}\r\n".encode() for split in ("train", "valid", "test")}


@pytest.fixture
def server(tmp_path):
    """A loopback server of the folder `server.root`, which notes what it was asked for."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            self.server.asked.append(self.path)

    root = tmp_path / "served"
    root.mkdir()
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=root)) as server:
        server.root, server.asked, server.url = root, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def serve_archive(server, name, texts):
    with tarfile.open(server.root / name, "w:gz", compresslevel=1) as tar:
        for split, text in texts.items():
            member = tarfile.TarInfo(f"./{split}.txt")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text))


@pytest.fixture
def tiny(server, monkeypatch):
    sums = {split: hashlib.sha256(text).hexdigest() for split, text in TEXTS.items()}
    entry = dataclasses.replace(
        datasets.DATASETS["wn18rr"], base_url=server.url, archive="t.tar.gz", sha256=sums
    )
    monkeypatch.setitem(datasets.DATASETS, "tiny", entry)
    serve_archive(server, "t.tar.gz", TEXTS)


@pytest.mark.parametrize("name", ["fb15k", "fb15k-237"])
def test_the_real_files_pass_their_checksums(name, server, data, tmp_path):
    texts = {split: gzip.decompress((data / name / f"{split}.tsv.gz").read_bytes()) for split in TEXTS}
    if archive := datasets.DATASETS[name].archive:
        texts = {split: text.replace(b"\n", b"\r\n") for split, text in texts.items()}
        serve_archive(server, archive, texts)
    else:
        for split, text in texts.items():
            (server.root / f"{split}.txt").write_bytes(text)
    files = datasets.download(name.upper(), tmp_path, mirror=server.url + "/")
    assert [path.read_bytes() for path in files] == list(texts.values())


def test_fetches_once_and_again_only_after_damage(tiny, server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    files = datasets.download("tiny")
    assert files.train.is_relative_to(tmp_path)
    assert datasets.download("tiny") == files and server.asked == ["/t.tar.gz"]
    files.valid.write_text("damaged")
    assert datasets.download("tiny").valid.read_bytes() == TEXTS["valid"]
    assert len(server.asked) == 2


def test_a_wrong_checksum_keeps_nothing(tiny, server, tmp_path):
    serve_archive(server, "t.tar.gz", TEXTS | {"train": b"other"})
    with pytest.raises(DataError, match=r"train split .* fails its checksum"):
        datasets.download("tiny", tmp_path)
    assert not (tmp_path / "tiny").exists()


def test_broken_downloads_are_named(tiny, server, tmp_path):
    archive = server.root / "t.tar.gz"
    archive.write_bytes(archive.read_bytes()[:40])
    with pytest.raises(DataError, match="not a whole archive"):
        datasets.download("tiny", tmp_path)
    serve_archive(server, "t.tar.gz", {"valid": b""})
    with pytest.raises(DataError, match=r"holds no train\.txt"):
        datasets.download("tiny", tmp_path)
    archive.unlink()
    with pytest.raises(StorageError, match=r"t\.tar\.gz: HTTP Error 404"):
        datasets.download("tiny", tmp_path)


def test_unknown_name():
    with pytest.raises(UsageError, match="wn18rr"):
        datasets.download("wn18")
