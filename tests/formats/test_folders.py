"""Which files a path names, and the one layout that they share."""

import os

import pyarrow as pa
import pytest

from flink_gpu.errors import DataError, StorageError, UsageError
from flink_gpu.formats import whole_files
from flink_gpu.formats.delimited import scan_csv
from flink_gpu.formats.edges import scan_edges
from flink_gpu.formats.listing import find_files
from flink_gpu.formats.scan import BATCH_BYTES
from flink_gpu.formats.vectors import scan_vectors
from flink_gpu.formats.whole_files import scan_files


@pytest.fixture
def folder(write, tmp_path):
    def folder(files):
        for name, text in files.items():
            write(text, f"in/{name}")
        return tmp_path / "in"

    return folder


def read(scan):
    return scan.to_arrow().to_pydict()


@pytest.mark.parametrize("short", ["0", "2"])
def test_a_short_part_has_the_layout_of_the_others(folder, short):
    path = folder(
        {"1": "".join(f"u{n}\tu{n + 1}\tfollows\n" for n in range(20)), short: "u50\tu77\tfollows\n"}
    )
    assert read(scan_edges(path))["relation"] == ["follows"] * 21


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a": "name,n\nx,1\n", "b": "y,2\n"}, {"name": ["x", "y"], "n": [1, 2]}),
        ({"a": "foo,bar\nx,y\n", "b": "foo,bar\nz,w\n"}, {"foo": ["x", "z"], "bar": ["y", "w"]}),
        ({"a": "x,y\n", "b": "", "c": "y,x\n1,2\n"}, {"x": [2], "y": [1]}),
        (
            {"a": "x,Rome\ny,Rome\n", "b": "user,Oslo\n"},
            {"f0": ["x", "y", "user"], "f1": ["Rome", "Rome", "Oslo"]},
        ),
        ({"a": "x,1\n", "b": "#y,2\n"}, {"f0": ["x", "#y"], "f1": [1, 2]}),
        ({"a": "1,\n2,\n", "b": "3,7\n"}, {"f0": [1, 2, 3], "f1": [None, None, 7]}),
        ({"a": "id;x\n1;1,234\n", "b": "id;x\n2;0,5\n"}, {"id": [1, 2], "x": [1.234, 0.5]}),
    ],
)
def test_parts_are_evidence_for_one_another(folder, files, expected):
    assert read(scan_csv(folder(files))) == expected


def test_a_header_in_a_later_part_alone_is_neither_a_row_nor_dropped(folder):
    with pytest.raises(DataError, match=r"b has the columns \['x', 'y'\], but .* has no header"):
        scan_csv(folder({"a": "p,1\nq,2\n", "b": "x,y\nr,3\n"}))


def test_keys_become_columns(folder):
    path = folder({"day=1/_zip=007/a.csv": "head,tail\na,b\n", "day=2/_zip=a%2Fb/a.csv": "head,tail\nb,c\n"})
    expected = {"head": ["a", "b"], "tail": ["b", "c"], "day": [1, 2], "_zip": ["007", "a/b"]}
    assert read(scan_csv(path)) == read(scan_csv(f"{path}/*/_*/*.csv")) == expected
    assert read(scan_edges(path)) == {**expected, "relation": ["edge"] * 2}
    scan = scan_csv(path, types={"day": "STRING"})
    assert next(scan.read(scan.splits[1], ["day"])).to_pydict() == {"day": ["2"]}


def test_keys_fill_the_roles_that_they_name(folder):
    path = folder({"relation=knows/a": "a b\n", "relation=7/a": "b c\nc a\n"})
    assert read(scan_edges(path))["relation"] == ["7", "7", "knows"]
    with pytest.raises(UsageError, match="relation= is for files without"):
        scan_edges(path, relation="r")
    with pytest.raises(DataError, match="no folder that names its relation"):
        scan_edges(folder({"stray": "a c\n"}))


def test_keys_follow_vectors(folder):
    path = folder({"fold=1/a.txt": "the 0.5 1\n", "fold=2/a.txt": "7 2 3\n"})
    assert read(scan_vectors(path)) == {"id": ["the", "7"], "vector": [[0.5, 1], [2, 3]], "fold": [1, 2]}


@pytest.mark.parametrize("pattern", ["", "/*", "/*/*.csv", "/**/*.csv", "/**", "/[a-z]?y*/*"])
def test_hidden_folders_are_skipped_under_globs(folder, pattern):
    names = ["day/a.csv", "_temporary/a.csv", ".ipynb_checkpoints/a.csv", "day/_old/a.csv", "day/.a.csv"]
    path = folder(dict.fromkeys(names, "x\n1\n"))
    assert [file.path for file in find_files(f"{path}{pattern}")] == [f"{path}/day/a.csv"]
    assert len(find_files(f"{path}/_*/*")) == len(find_files(path / "_temporary")) == 1


def test_a_file_behind_links_is_read_once_and_a_broken_link_is_named(folder):
    path = folder({"day=2/a.csv": "x\n1\n"})
    (path / "a-latest").symlink_to("day=2")
    (path / "day=2/up").symlink_to("..")
    (path / "day=2/b.csv").symlink_to("a.csv")
    assert read(scan_csv([path, path / "a-latest"])) == {"x": [1], "day": [2]}
    (path / "gone.csv").symlink_to("nothing")
    with pytest.raises(UsageError, match=r"gone\.csv is .* a broken link"):
        find_files(path)


@pytest.mark.parametrize("part", ["", "/**/*.csv", "/data", "/data/day=1", "/.."])
@pytest.mark.parametrize(
    ("sign", "name"),
    [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg"), ("schema/schema-0", "Paimon")],
)
def test_a_table_format_is_sent_to_its_connector(folder, sign, name, part):
    path = folder({sign: "{}", "data/day=1/a.csv": "x\n1\n"})
    with pytest.raises(UsageError, match=f"Flink's {name} connector"):
        scan_csv(f"{path}{part}")
    assert read(scan_csv(path / "data/day=1/a.csv")) == {"x": [1]}


def test_folders_that_only_share_a_formats_names_are_read(folder):
    assert len(find_files(folder({"metadata/a.json": "{}", "schema/a.sql": ""}))) == 2


@pytest.mark.parametrize(("rows", "keeps_time"), [(1, True), (1, False), (50_000, False)])
def test_a_file_rewritten_at_the_same_size_is_noticed(write, rows, keeps_time):
    path = write("x\n" + "1\n" * rows + "2\n" + "1\n" * rows)
    os.utime(path, (1e9, 1e9))
    scan = scan_csv(path)
    write("x\n" + "1\n" * rows + "3\n" + "1\n" * rows)
    if keeps_time:
        os.utime(path, (1e9, 1e9))
    with pytest.raises(StorageError, match="changed after its table was defined"):
        scan.to_arrow()


def test_an_earlier_copy_of_a_file_is_the_same_file(write):
    scan = scan_csv(path := write("x\n" + "1\n" * 50_000))
    os.utime(path, (1e9, 1e9))
    assert len(scan.to_arrow()) == 50_000


def test_whole_files_come_as_stored_in_bounded_batches(tmp_path, monkeypatch):
    sizes = [0, 10, 3 << 20, 3 << 20, 9 << 20, 10]
    contents = {tmp_path / f"{number}.png.gz": os.urandom(size) for number, size in enumerate(sizes, start=8)}
    for path, content in contents.items():
        path.write_bytes(content)
    scan = scan_files(tmp_path, split_bytes=1 << 30)
    batches = list(scan.read(scan.splits[0]))
    assert all(batch[:-1].nbytes <= BATCH_BYTES for batch in batches)
    expected = {"path": list(map(str, contents)), "content": list(contents.values())}
    assert pa.Table.from_batches(batches).to_pydict() == read(scan_files(tmp_path)) == expected
    (tmp_path / "9.png.gz").write_bytes(b"changed")
    with pytest.raises(StorageError, match=r"9\.png\.gz changed"):
        scan.to_arrow()
    monkeypatch.setattr(whole_files, "MAX_FILE_BYTES", 8 << 20)
    with pytest.raises(DataError, match=r"12\.png\.gz has 9,437,184 bytes; the limit"):
        scan_files(tmp_path)


def test_a_name_that_is_not_utf_8_is_read_but_is_no_value(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.csv")).write_text("x\n1\n")
    assert read(scan_csv(tmp_path)) == {"x": [1]}
    with pytest.raises(DataError, match="is not UTF-8"):
        scan_files(tmp_path)
