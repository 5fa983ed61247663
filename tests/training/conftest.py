import pytest

from tests.training.processes import Processes


@pytest.fixture(scope="package")
def processes():
    pool = Processes()
    yield pool
    pool.close()
