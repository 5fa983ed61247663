import numpy as np
import pytest
import scipy.io
import scipy.sparse


@pytest.fixture(params=[1, 2, 3], ids=lambda size: f"{size}ranks")
def ranks(request):
    return request.param


@pytest.fixture(scope="session")
def mnist(data):
    return np.loadtxt(data / "mnist5k" / "mnist_5k.csv.gz", delimiter=",", dtype=np.float32)[:, :784].copy()


@pytest.fixture(scope="session")
def market(data):
    """Reads a Matrix Market file by name, with SciPy."""
    return lambda name: scipy.sparse.csr_array(
        scipy.io.mmread(data / "matrix-market" / f"{name}.mtx"), dtype=float
    )
