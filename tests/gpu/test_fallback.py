"""A function that works on a laptop gives its answer under `auto` on a GPU host too."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.linear_model import LinearRegression

import flink_gpu as gpu
from flink_gpu.runtime.batches import arrow_from_dense
from tests.support.sessions import apply, open_session, persist_to, read_all, stage

pytestmark = pytest.mark.gpu
X = np.random.default_rng(0).random((500, 4))
WEIGHTS = np.arange(4.0)
ROWS = pa.record_batch({"v": arrow_from_dense(X)})
MODEL = LinearRegression().fit(X, X @ WEIGHTS)


class Converting:
    def __init__(self, weights):
        self.weights = np.asarray(weights)

    def __call__(self, v):
        return v @ self.weights


def in_place_first(v):
    v *= 2
    return np.asarray(v) @ WEIGHTS / 2


def scoring(fn, constants=None, **keywords):
    return stage(fn, ["v"], {"y": "DOUBLE"}, constants, **keywords)


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize(
    "step",
    [
        scoring(lambda v: np.asarray(v) @ WEIGHTS),
        scoring(lambda v: v @ WEIGHTS),
        scoring(MODEL.predict),
        scoring(in_place_first),
        scoring(Converting, {"weights": WEIGHTS}),
        scoring(lambda v: v.numpy() @ WEIGHTS, library="torch"),
    ],
    ids=["asarray", "captured array", "scikit-learn", "in place", "constructor", "torch"],
)
def test_it_runs_on_the_cpu_with_the_reason(tmp_path, step, is_stored):
    source = persist_to(tmp_path, ROWS) if is_stored else ROWS.schema
    with open_session(source, [step], device="auto") as session:
        found = read_all(session) if is_stored else session.call(ROWS)
    np.testing.assert_allclose(found["y"], X @ WEIGHTS)
    assert (session.metrics["device"], session.metrics["fallbacks"]) == ("cpu", 1)
    assert "raised" in session.metrics["deviceReason"] and "on cuda:0" in session.metrics["deviceReason"]


def test_its_neighbours_stay_on_the_gpu():
    where = stage(lambda v: [type(v).__module__.partition(".")[0]] * len(v), ["v"], {"library": "STRING"})
    with open_session(ROWS.schema, [scoring(MODEL.predict), where], device="auto") as session:
        assert set(session.call(ROWS)["library"].to_pylist()) == {"cupy"}


def test_a_real_mistake_is_reported_as_on_a_laptop():
    with pytest.raises(gpu.FunctionError, match="raised IndexError"):
        apply(ROWS, scoring(lambda v: np.asarray(v)[:, 9]), device="auto")


def test_where_the_gpu_was_demanded_the_error_names_the_way_out():
    with pytest.raises(gpu.FunctionError, match=r"gets CuPy arrays.*device='auto'"):
        apply(ROWS, scoring(MODEL.predict), device="cuda")


@pytest.mark.flink
def test_map_blocks_falls_back_too(t_env):
    large = np.random.default_rng(0).random((80_000, 64))
    weights = np.ones((64, 2))
    matrix = gpu.linalg.Matrix.from_rows(gpu.from_numpy(t_env, large, dtype=np.float64))
    np.testing.assert_allclose(matrix.map_blocks(lambda block: block @ weights).to_numpy(), large @ weights)
    with pytest.raises(gpu.FunctionError, match="TypeError"):
        matrix.map_blocks(lambda block: block @ weights).to_numpy(device="cuda")
