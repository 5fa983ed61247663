"""A damaged file gives rows or a clear error: no other exception, crash or runaway allocation."""

import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flink_gpu.formats.delimited import scan_csv
from flink_gpu.formats.edges import scan_edges
from flink_gpu.formats.json_lines import scan_json
from flink_gpu.formats.matrix_market import scan_matrix_market
from flink_gpu.formats.parquet import scan_parquet
from flink_gpu.formats.vectors import scan_vectors
from tests.support.fuzzing import damaged_bytes, randoms, success_or_a_clear_error

VECTORS = np.arange(12, dtype=np.float32).reshape(4, 3)


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


FILES = {
    "table.csv": (
        scan_csv,
        b'id,name,price,day\n1,"a, b",1.5,2020-01-01\n2,"c\n""d""",,2020-01-02\n3,e,2e3,\n',
    ),
    "table.csv.gz": (scan_csv, gzip.compress(b"a;b\n1;2,5\n3;4,5\n", mtime=0)),
    "wide.csv": (scan_csv, "a\tb\r\n1\té\r\n2\tx\r\n".encode("utf-16")),
    "edges.tsv": (scan_edges, b"# a comment\nann\tknows\tbob\nbob\tlikes\tcy\ncy\tknows\tann\n"),
    "weighted.csv": (scan_edges, b"source,target,weight\n1,2,0.5\n2,3,1.5\n"),
    "triples.nt": (scan_edges, b'<a> <p> <b> .\n_:n <p> "t\\u00e9xt \\"q\\""@en .\n<b> <p> "1"^^<int> .\n'),
    "graph.edgelist": (scan_edges, b"a b {'weight': 0.5, 'type': 'it\\'s'}\nb c {}\nc a {'weight': 2}\n"),
    "edges.jsonl": (scan_edges, b'{"src": "a", "dst": "b", "weight": 1}\n{"src": "b", "dst": "c"}\n'),
    "rows.jsonl": (
        scan_json,
        b'{"a": 1, "b": [0.5, null], "c": {"d": "x"}}\n{"a": null, "b": [], "e": true}\n',
    ),
    "spark.csv": (scan_csv, b',id,text,\n0,1,"a \\"b\\", c",\n1,2,C:\\dir,\n# end\n'),
    "words.vec": (scan_vectors, b"3 2\nthe 0.1 0.2\nof 0.3 0.4\nand 0.5 0.6\n"),
    "columns.csv": (scan_vectors, b"1.0,2.0,3.0\n4.0,5.0,6.0\n7.0,8.0,9.0\n"),
    "vectors.npy": (scan_vectors, written(lambda file: np.save(file, VECTORS))),
    "vectors.fvecs": (scan_vectors, b"".join(b"\3\0\0\0" + row.tobytes() for row in VECTORS)),
    "sparse.mtx": (
        scan_matrix_market,
        b"%%MatrixMarket matrix coordinate real symmetric\n% note\n3 3 3\n1 1 1.5\n2 1 -2\n3 3 4e1\n",
    ),
    "dense.mtx": (scan_matrix_market, b"%%MatrixMarket matrix array integer skew-symmetric\n3 3\n1\n2\n3\n"),
    "table.parquet": (
        scan_parquet,
        written(lambda file: pq.write_table(pa.table({"s": list("abcd"), "v": list(VECTORS)}), file)),
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_gives_rows_or_a_clear_error(name, tmp_path):
    (scan, original), file = FILES[name], tmp_path / name
    file.write_bytes(original)
    assert scan(file).to_arrow().num_rows >= 2
    for random in randoms(60):
        contents = damaged_bytes(original, random)
        file.write_bytes(contents)
        with success_or_a_clear_error(contents):
            scan(file, split_bytes=random.choice([20, 1 << 20])).to_arrow().validate(full=True)
