import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import flink_gpu as gpu
from tests.sql.helpers import random_rows, vectors
from tests.support.tables import report

pytestmark = pytest.mark.flink


@pytest.mark.auto
def test_each_key_gets_its_rows_in_order_across_batches(make_env):
    t_env = make_env(config={"gpu.batch.max-rows": 500})
    random = np.random.default_rng(0)
    users = np.concatenate([np.zeros(1700, int), random.integers(1, 800, 2300)])
    frame = pd.DataFrame({"user": users, "at": random.permutation(4000), "x": random.integers(0, 9, 4000)})
    rows = pa.table(frame).set_column(0, "user", pa.array(users, mask=users == 7))

    def running(at, x):
        return {"at": at, "total": x.cumsum()}

    table = gpu.map_groups(
        gpu.from_arrow(t_env, rows),
        running,
        by=["user"],
        order_by=["at"],
        inputs=["at", "x"],
        outputs={"at": "BIGINT", "total": "BIGINT"},
    )

    found = gpu.to_arrow(table).sort_by("at")
    expected = frame.sort_values("at").assign(total=lambda rows: rows.groupby("user").x.cumsum())
    assert found.column_names == ["user", "at", "total"]
    assert found["total"].to_pylist() == expected.total.tolist()
    assert found["user"].fill_null(7).to_pylist() == expected.user.tolist()
    assert report(t_env)["batches"] < 20


def test_single_values_are_one_row_and_null_inputs_are_not_shown(t_env):
    matrix = random_rows(6, 3)
    rows = pa.table({"a key": ["p", "p", "q", "q", "q", "r"], "v": vectors(matrix, null_at=[4, 5])})
    table = gpu.map_groups(
        gpu.from_arrow(t_env, rows),
        lambda v: (np.stack(v).mean(axis=0), len(v), f"{type(v).__name__} from {v.index[0]}"),
        by=["a key"],
        inputs=["v"],
        outputs={"mean": "ARRAY<FLOAT>", "n": "INT", "got": "STRING"},
        library="pandas",
    )
    found = gpu.to_arrow(table).sort_by("a key").to_pydict()
    assert (found["a key"], found["n"], found["got"]) == (["p", "q"], [2, 2], ["Series from 0"] * 2)
    np.testing.assert_allclose(found["mean"], matrix[:4].reshape(2, 2, 3).mean(axis=1), rtol=1e-6)


def test_a_stream_and_a_missing_key_are_refused(t_env, make_env):
    arguments = {"inputs": ["id"], "outputs": {"n": "INT"}}
    with pytest.raises(gpu.UsageError, match="needs batch mode"):
        gpu.map_groups(gpu.from_numpy(make_env(streaming=True), [[1]]), len, by=["id"], **arguments)
    with pytest.raises(gpu.UsageError, match="by is empty"):
        gpu.map_groups(gpu.from_numpy(t_env, [[1]]), len, by=[], **arguments)
