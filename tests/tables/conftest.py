import pytest

from flink_gpu.storage.block_store import BlockStore


@pytest.fixture
def store(tmp_path):
    return BlockStore(str(tmp_path / "tables"))


@pytest.fixture
def own_env(make_env, store):
    """Makes environments on the test's own folder."""

    def make(parallelism=2, *, config=None, **keywords):
        return make_env(parallelism, config={"gpu.persist.dir": store.root, **(config or {})}, **keywords)

    return make
