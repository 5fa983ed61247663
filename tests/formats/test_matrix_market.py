import numpy as np
import pytest
import scipy.io
import scipy.sparse

from flink_gpu.errors import DataError
from flink_gpu.formats.matrix_market import scan_matrix_market


def sparse(path, **options):
    scan = scan_matrix_market(path, imaginary=True, **options)
    i, j, real, imaginary = (column.to_numpy() for column in scan.to_arrow().columns)
    return scipy.sparse.coo_array((real + 1j * imaginary, (i, j)), scan.shape)


A = np.random.default_rng(0).integers(-3, 4, (6, 6))
MATRICES = {
    "general": A[:, :4] / 4,
    "symmetric": A + A.T,
    "skew-symmetric": (A - A.T) / 2,
    "hermitian": A + A.T + 1j * (A - A.T),
}


@pytest.mark.parametrize("symmetry", MATRICES)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array])
def test_reads_what_scipy_writes(tmp_path, symmetry, form):
    scipy.io.mmwrite(path := tmp_path / "m.mtx", form(MATRICES[symmetry]), symmetry=symmetry)
    np.testing.assert_array_equal(sparse(path, split_bytes=12).toarray(), MATRICES[symmetry])


def test_real_files_match_scipy(data):
    paths = sorted((data / "matrix-market").glob("*.mtx"))
    assert len(paths) >= 14
    for path in paths:
        ours, reference = sparse(path, split_bytes=200_000), scipy.io.mmread(path)
        assert (ours.shape, ours.nnz) == (reference.shape, reference.nnz), path
        assert (ours.tocsr() != reference.tocsr()).nnz == 0, path


BANNER = "%%MatrixMarket matrix coordinate real general\n"


def test_loose_spelling(write):
    text = BANNER.upper() + "%note\n\n 2  3 2\r\n1\t1 1.5D+1\r\n% more\n2 3 +.5 \n\n"
    assert scan_matrix_market(write(text, "m.mtx.gz")).to_arrow().to_pydict() == {
        "row_index": [0, 1],
        "column_index": [0, 2],
        "entry": [15, 0.5],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 1 1\n", "line 1: .* not a Matrix Market banner"),
        (BANNER + "2 2\n", "line 2: expected the numbers of rows, columns and entries"),
        (BANNER + "2 2 2\n1 1 1\n", "line 2: .* promises 2 entries, but 1 follow"),
        (BANNER + "2 2 2\n1 1 1\n0 1 1\n", "line 4: the row '0' is not a whole number from 1 to 2"),
        (BANNER + "2 2 2\n1 1 1\n1 3 1\n", "line 4: the column '3'"),
        (BANNER + "2 2 2\n1 1 1\n1 2\n", "line 4: expected 3 values"),
        (BANNER + "2 2 1\n1 1 1,500\n", "line 3: the entry '1,500'"),
        (BANNER.replace("real", "integer") + "1 1 1\n1 1 9007199254740993\n", "line 3: the entry"),
        (BANNER.replace("general", "symmetric") + "2 3 0\n", "must be square"),
        (BANNER.replace("real", "complex") + "1 1 1\n1 1 1 1\n", "complex.*imaginary=True"),
    ],
)
def test_bad_files_are_refused(write, text, message):
    with pytest.raises(DataError, match=message):
        scan_matrix_market(write(text), split_bytes=4).to_arrow()
