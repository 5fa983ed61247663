import io

import numpy as np
import pyarrow as pa
import pytest

from flink_gpu.errors import DataError, UsageError
from flink_gpu.formats.vectors import scan_vectors

MATRIX = np.random.default_rng(0).normal(size=(40, 5)).astype(np.float32)


def read(path, **options):
    found = scan_vectors(path, **options).to_arrow().to_pydict()
    return found["id"], found["vector"]


def npy(matrix):
    np.save(buffer := io.BytesIO(), matrix)
    return buffer.getvalue()


def fvecs(matrix):
    return b"".join(np.int32(len(row)).tobytes() + row.tobytes() for row in matrix)


def savetxt(matrix, **options):
    np.savetxt(buffer := io.BytesIO(), matrix, **options)
    return buffer.getvalue()


FILES = {
    "m.npy": npy(MATRIX),
    "m.npy.gz": npy(MATRIX),
    "fortran.npy": npy(np.asfortranarray(MATRIX)),
    "big-endian.npy": npy(MATRIX.astype(">f4")),
    "m.fvecs": fvecs(MATRIX),
    "m.fvecs.zst": fvecs(MATRIX),
    "m.txt": savetxt(MATRIX, header="made by NumPy"),
    "m.csv.gz": savetxt(MATRIX, delimiter=",", header="a,b,c,d,e"),
}


@pytest.mark.parametrize("name", FILES)
def test_rows_are_numbered_across_splits_and_files(write, name):
    paths = [write(FILES[name], f"{i}-{name}") for i in range(2)]
    assert len(scan_vectors(paths, split_bytes=300).splits) > 2 or name.endswith((".gz", ".zst"))
    assert read(paths, split_bytes=300) == (list(range(80)), MATRIX.tolist() * 2)


def test_precision_follows_the_file_or_the_option(write):
    path = write(npy(np.array([[0.1, 1e300]])), "m.npy")
    assert read(path)[1] == [[0.1, 1e300]]
    with pytest.raises(DataError, match="does not fit float32"):
        read(path, dtype="float32")
    with pytest.raises(DataError, match="9007199254740993 in vector 0"):
        read(write(npy(np.array([[2**53 + 1]])), "i.npy"))
    text = write("0.1,1e300\n")
    assert read(text, dtype=np.float64)[1] == [[0.1, 1e300]]
    with pytest.raises(DataError, match="line 1: value 2 of the vector, '1e300', is not a FLOAT"):
        read(text)
    assert scan_vectors(write(npy(MATRIX.astype("f2")), "h.npy")).schema.types[1] == pa.list_(pa.float32())


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("2 2\nthe 0.5 -1 \n2024 3 4e0 \n", ["the", "2024"]),
        ("2 2\n7 0.5 -1\n007 3 4\n", ["7", "007"]),
        ('" 0.5 -1\n# 3 4\n', ['"', "#"]),
        (", 0.5 -1\nnew\xa0york 3 4\n", [",", "new\xa0york"]),
        ("id;x;y\n1;0,5;-1\n2;3;4,0\n", [1, 2]),
        ("x,y,doc_id\n0.5,-1,7.0\n3,4,9.0\n", [7, 9]),
        (",0,1\n5,0.5,-1\n6,3,4\n", [5, 6]),
        (". . . 0.5 -1\nat name@host 3 4\n", [". . .", "at name@host"]),
        ("2 2\nroute 66 0.5 -1.0\n##ing 3 4\n", ["route 66", "##ing"]),
        ("token,x,y\n##ing,0.5,-1\n#,3,4\n", ["##ing", "#"]),
        ("New York\t0.5\t-1\nRome\t3\t4\n", ["New York", "Rome"]),
        ('id,embedding\na,"[0.5, -1]"\nb,"[3, 4]"\n', ["a", "b"]),
        ("8\t0.5 -1.0\n9\t3.0 4.0\n", [8, 9]),
        ("[0.5, -1]\n[3, 4]\n", [0, 1]),
        ("0,5 -1\n3 4,0\n", [0, 1]),
    ],
)
def test_text_layouts(write, text, ids):
    assert read(write(text)) == (ids, [[0.5, -1], [3, 4]])


def test_columns_in_doubt_are_asked_about(write):
    path = write("7,0.5,1.5\n3,2.5,3.5\n")
    with pytest.raises(DataError, match="id_column=0"):
        read(path)
    assert read(path, id_column=0) == ([7, 3], [[0.5, 1.5], [2.5, 3.5]])
    assert read(path, id_column=False, ignore_columns=[-1]) == ([0, 1], [[7, 0.5], [3, 2.5]])
    path = write("id,x,label\n1,0.5,3\n")
    with pytest.raises(DataError, match="ignore_columns=\\['label'\\]"):
        read(path)
    assert read(path, ignore_columns=["label"], id_type="STRING") == (["1"], [[0.5]])


def test_a_total_row_is_pointed_out(write):
    with pytest.warns(UserWarning, match="line 4: 'Total' is not a number"):
        read(write("id,x\n1,2\n2,3\nTotal,5\n"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.txt", "1,2\n1,2,3,4\n1,2,3\n", "line 2: expected 2 values but found 4"),
        ("r.csv", 'a,"[1,2]"\nb,"[1,2,3]"\n', "line 2: a vector of 3 values after vectors of 2"),
        ("w.vec", "2 3\na 1 2 3\nb 1 2\n", "line 3: expected 4 values but found 3"),
        ("g.txt", "a 0.1 0.2\nb 0.1 0.2 0.3\nc 0.3 0.4\n", "line 2: expected 3 values but found 4"),
        ("s.txt", "1 2\n1 2 3\n4 5 6\n", "line 2: expected 2 values but found 3"),
        ("n.csv", "1,2,3\n1,,3\n", "line 2: value 2 of the vector"),
        ("cut.npy", npy(MATRIX)[:-1], "cut short"),
        ("cut.npy.gz", npy(MATRIX)[:-1], "cut short"),
        ("text.npy", "1,2\n", "not a readable .npy"),
        ("pickled.npy", npy(np.array([[{}]])), "holds object"),
        ("cube.npy", npy(np.zeros((2, 2, 2))), "shape \\(2, 2, 2\\)"),
        ("cut.fvecs", fvecs(MATRIX)[:-4], "ends inside vector 39"),
        ("ragged.fvecs", fvecs([MATRIX[0, :1], MATRIX[0, :3]]), "vector 1 has 3 values"),
        ("huge.fvecs", b"\xff\xff\xff\x7f", "the limit is"),
        ("huge.vec", "1 99999999999\na 1 2\n", "the limit is"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value[-6:] else "",
)
def test_bad_files_are_named(write, name, content, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read(write(content, name))


def test_files_and_options_must_agree(write):
    first = write(npy(MATRIX), "a.npy")
    with pytest.raises(DataError, match="vectors of length 2"):
        scan_vectors([first, write("0.5,1.5\n")])
    with pytest.raises(UsageError, match="is binary"):
        scan_vectors(first, id_column=0)
