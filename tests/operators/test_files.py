"""The readers through Flink, from a disk and from an S3 server on loopback."""

import gzip
import io

import numpy as np
import pyarrow as pa
import pytest

import flink_gpu as gpu
from flink_gpu.formats.delimited import scan_csv
from flink_gpu.formats.edges import scan_edges
from flink_gpu.formats.matrix_market import scan_matrix_market
from flink_gpu.formats.vectors import scan_vectors
from flink_gpu.storage.paths import as_path
from tests.support.s3 import s3_server

ROWS = [{"id": number, "tags": [f"t{number}", None], "at": {"x": number / 2}} for number in range(300)]


@pytest.fixture(scope="module")
def put():
    """Uploads files, and gives the URI of a path among them."""
    with s3_server() as (root, _):

        def put(path, files=()):
            for name, content in dict(files).items():
                (as_path(root) / name).write_bytes(content)
            return root.replace("?", f"/{path}?")

        yield put


@pytest.mark.flink
def test_json_and_whole_files_reach_sql_and_functions(t_env, tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(
        pa.Table.from_pylist(ROWS).to_pandas().to_json(orient="records", lines=True)
    )
    rows = gpu.read_json(t_env, path, split_bytes=2000)
    assert gpu.to_arrow(rows.filter(rows.id >= 0)).sort_by("id").to_pylist() == ROWS
    (tmp_path / "large.bin").write_bytes(large := np.random.default_rng(0).bytes(7 << 20))
    files = gpu.read_files(t_env, tmp_path)
    found = gpu.to_arrow(files.filter(files.path.like("%.bin"))).to_pylist()
    assert found == [{"path": f"{tmp_path}/large.bin", "content": large}]


@pytest.mark.flink
def test_explain_shows_how_files_were_understood(t_env, tmp_path):
    (tmp_path / "day=1").mkdir()
    (tmp_path / "day=1" / "edges.csv").write_text(";source;target;weight\n0;a;b;0,5\n")
    text = gpu.explain(gpu.read_edges(t_env, tmp_path))
    for finding in (
        "encoding='utf-8', delimiter=';'",
        "the header is ['', 'source', 'target', 'weight']",
        "columns=[None, 'head', 'tail', 'weight']",
        "from the names of folders: day",
        "weight DOUBLE, day BIGINT",
    ):
        assert finding in text


@pytest.mark.flink
def test_a_job_reads_from_s3_and_reads_back_what_it_wrote(t_env, put):
    body = "".join(f"{number},é{number}\n" for number in range(2000)).encode()
    parts = {"in/day=1/a.csv": b"id,text\n" + body, "in/day=2/a.csv.gz": gzip.compress(b"id,text\n7,x\n")}
    table = gpu.read_csv(t_env, put("in", {**parts, "in/_temporary/a.csv": b"?"}), split_bytes=9000)
    assert "secret" not in gpu.explain(table)
    gpu.write_parquet(table, put("out"))
    found = gpu.to_arrow(gpu.read_parquet(t_env, put("out"))).sort_by(
        [("day", "ascending"), ("id", "ascending")]
    )
    assert found.to_pydict() == {
        "id": [*range(2000), 7],
        "text": [*(f"é{number}" for number in range(2000)), "x"],
        "day": [1] * 2000 + [2],
    }
    files = gpu.to_arrow(gpu.read_files(t_env, put("in/*/*.gz"))).to_pylist()
    assert files == [{"path": "s3://bucket/tables/in/day=2/a.csv.gz", "content": parts["in/day=2/a.csv.gz"]}]


def test_every_format_reads_from_s3(put):
    matrix = np.asfortranarray(np.arange(12, dtype=np.float32).reshape(4, 3))
    np.save(stored := io.BytesIO(), matrix)
    market = b"%%MatrixMarket matrix coordinate real general\n2 2 1\n2 1 0.5\n"
    put("", {"m.npy": stored.getvalue(), "m.mtx": market, "two words.tsv": b"a\tb\n"})
    assert scan_vectors(put("m.npy"), split_bytes=24).to_arrow()["vector"].to_pylist() == matrix.tolist()
    assert scan_matrix_market(put("m.mtx")).to_arrow()["entry"].to_pylist() == [0.5]
    assert scan_edges(put("two%20words.tsv")).to_arrow()["tail"].to_pylist() == ["b"]


def test_errors_on_s3_name_the_file_and_not_the_credentials(put):
    changed = scan_csv(put("changed.csv", {"changed.csv": b"x\n1\n"}))
    put("", {"changed.csv": b"x\n2\n", "bad.csv": b"x,y\n1,2\n3\n", "bad.csv.gz": b"x"})
    put("", {"half/_INCOMPLETE": b"", "half/a.csv": b"", "delta/_delta_log/0.json": b"", "delta/a.csv": b""})
    for step, message in [
        (changed.to_arrow, r"changed\.csv changed"),
        (lambda: scan_csv(put("bad.csv")), r"bad\.csv, line 3"),
        (lambda: scan_csv(put("bad.csv.gz")), r"bad\.csv\.gz is damaged"),
        (lambda: scan_csv(put("nothing")), "nothing does not exist"),
        (lambda: scan_csv(put("*.xlsx")), r"\*\.xlsx matches no files"),
        (lambda: scan_csv(put("half")), "half is half written"),
        (lambda: scan_csv(put("delta")), "delta is a table in Delta's format"),
    ]:
        with pytest.raises(gpu.FlinkGpuError, match=f"^s3://bucket/tables/{message}") as failure:
            step()
        assert "secret" not in str(failure.value)
