import pytest

from tests.support.sessions import own_pool


@pytest.fixture
def small_card(tmp_path, monkeypatch):
    """Keywords for sessions whose workers share pretend GPUs of 64 MiB."""
    monkeypatch.setenv("PRETEND_GPU_BYTES", str(64 << 20))
    monkeypatch.setenv("PRETEND_GPU_LEDGER", str(tmp_path / "ledger"))
    with own_pool() as keywords:
        yield keywords


@pytest.fixture
def counted():
    """Calls a function, and gives the operations that it started on the device and its waits for them."""
    from tests.pretend_gpu.streams import counts

    def count(action):
        before = counts.copy()
        action()
        return counts["operations"] - before["operations"], counts["waits"] - before["waits"]

    return count
