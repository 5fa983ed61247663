import pytest

from flink_gpu.storage.block_store import BlockStore


@pytest.fixture
def store(tmp_path):
    return BlockStore(str(tmp_path / "tables"))
