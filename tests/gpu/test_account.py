"""One memory account for each card: what is only cached gives way to work, in whichever worker it is."""

import numpy as np
import pyarrow as pa
import pytest
import torch

import flink_gpu as gpu
from flink_gpu.runtime.batches import arrow_from_dense
from tests.support.sessions import eventually, open_session, persist_to, read_all, run_alone, stage

pytestmark = [pytest.mark.gpu, pytest.mark.pretend_gpu]
MIB = 1 << 20
ROWS = pa.record_batch({"v": arrow_from_dense(np.ones((24 * MIB // 1024, 256), np.float32))})
FEW = ROWS.slice(0, 8)
SUMS = stage(lambda v: v.sum(1), ["v"], {"sum": "FLOAT"}, library="torch")


def take(mebibytes):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device="cuda")


def needing(mebibytes):
    def fn(v):
        take(mebibytes)
        return torch.full((len(v),), len(v))

    return stage(fn, ["v"], {"rows": "BIGINT"}, library="torch")


class Model:
    def __init__(self, mebibytes):
        self.weights = take(mebibytes)

    def __call__(self, v):
        return v.sum(1)


def model(mebibytes):
    return stage(Model, ["v"], {"sum": "FLOAT"}, {"mebibytes": mebibytes}, library="torch")


def run(source, step, pool, **needs):
    with open_session(source, [step], device="cuda:0", keywords=pool, **needs) as session:
        found = session.call(FEW) if isinstance(source, pa.Schema) else read_all(session)
        session.request({"type": "end"})
    return found, session.metrics


def used_bytes(pool):
    def fn(v):
        free, total = torch.cuda.mem_get_info()
        return [total - free] * len(v)

    return run(FEW.schema, stage(fn, ["v"], {"used": "BIGINT"}, library="torch"), pool)[0]["used"][0].as_py()


def elsewhere(pool, name):
    """Keywords for sessions of another worker on the same card, as another job's `python.files` would get."""
    return pool | {"code": (name, b"")}


def test_unused_models_give_way_before_a_batch_is_halved(small_card):
    for mebibytes in (14, 15, 16):
        run(FEW.schema, model(mebibytes), small_card)
    assert set(run(FEW.schema, needing(40), small_card)[0]["rows"].to_pylist()) == {len(FEW)}


def test_other_workers_blocks_and_models_give_way_too(small_card, tmp_path):
    run(persist_to(tmp_path, ROWS, blocks=48), SUMS, elsewhere(small_card, "scans"))
    run(FEW.schema, model(20), elsewhere(small_card, "predicts"))
    assert set(run(FEW.schema, needing(60), small_card)[0]["rows"].to_pylist()) == {len(FEW)}


def test_a_model_in_use_stays(small_card):
    with open_session(FEW.schema, [model(40)], device="cuda:0", keywords=small_card) as session:
        session.call(FEW)
        with pytest.raises(gpu.OutOfMemoryError, match="even for one row"):
            run(FEW.schema, needing(40), small_card)
        assert session.call(FEW)["sum"].to_pylist() == [256] * len(FEW)


def test_workers_together_cache_half_the_card_and_the_idle_one_makes_room(small_card, tmp_path):
    table = persist_to(tmp_path, ROWS, blocks=48)
    run(table, SUMS, elsewhere(small_card, "earlier"))
    _, second_pass = [run(table, SUMS, small_card)[1] for _ in range(2)]
    assert "bytesToDevice" not in second_pass
    assert 24 * MIB <= used_bytes(small_card) <= 33 * MIB


def test_training_finds_the_card_cleared_and_it_stays_so(small_card, tmp_path):
    table = persist_to(tmp_path, ROWS, blocks=48)
    run(table, SUMS, elsewhere(small_card, "scans"))
    run(FEW.schema, model(20), small_card)
    training = {"device": "cuda:0", "clears_card": True, "keywords": small_card}
    assert run_alone(lambda gang: len(take(63)), tmp_path, **training)[0] == 63 * MIB
    with open_session(FEW.schema, [SUMS], exclusive=True, **training):
        passes = [run(table, SUMS, elsewhere(small_card, "scans"))[1] for _ in range(2)]
    assert passes[1]["bytesToDevice"] == 24 * MIB


def test_a_deleted_tables_memory_goes_back_to_the_card(small_card, tmp_path):
    from flink_gpu.storage.block_store import BlockStore
    from flink_gpu.storage.cleanup import collect

    table = persist_to(tmp_path, ROWS, blocks=48)
    run(table, SUMS, elsewhere(small_card, "scans"))
    assert used_bytes(small_card) >= 24 * MIB
    store = BlockStore(str(tmp_path))
    store.drop(store.names()[0])
    collect(store)
    eventually(lambda: used_bytes(small_card) < MIB, seconds=20)
