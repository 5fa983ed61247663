import numpy as np
import pytest

from tests.sql.helpers import query, random_rows, report, timed, vectors, view

pytestmark = pytest.mark.flink

ALL = "VEC_SUM(v) AS total, VEC_AVG(v) AS mean, GPU_GRAM(v) AS gram, GPU_COVARIANCE(v) AS covariance"


def check(row, rows, tolerance):
    rows = rows.astype(np.float64)
    expected = {
        "total": rows.sum(0),
        "mean": rows.mean(0),
        "gram": rows.T @ rows,
        "covariance": np.cov(rows.T),
    }
    for name, reference in expected.items():
        found = np.array(row[name])
        np.testing.assert_allclose(
            found, reference, rtol=0, atol=tolerance * abs(reference).max(), err_msg=name
        )
        assert np.array_equal(found, found.T)


@pytest.mark.parametrize(("dtype", "offset", "tolerance"), [(np.float32, 1e3, 1e-5), (np.float64, 1e6, 1e-9)])
def test_groups_of_every_size_far_from_the_origin(make_env, device, dtype, offset, tolerance):
    t_env = make_env(config={"gpu.device": device})
    matrix = random_rows(24_000, 48, dtype=dtype) + dtype(offset)
    groups = np.zeros(len(matrix), np.int64)
    groups[::1000], groups[7], groups[9] = 1, 2, 3
    source = view(t_env, g=groups, v=vectors(matrix, null_at=[5, 9]))

    large, small, single, empty = query(t_env, f"SELECT g, {ALL} FROM {source} GROUP BY g", "g").to_pylist()

    check(large, matrix[(groups == 0) & (np.arange(len(matrix)) != 5)], tolerance)
    check(small, matrix[groups == 1], tolerance)
    assert single["covariance"] is None
    np.testing.assert_allclose(single["gram"], np.outer(matrix[7], matrix[7]), rtol=1e-6)
    assert empty == {"g": 3, "total": None, "mean": None, "gram": None, "covariance": None}
    counters = report(t_env)
    assert counters["sessions"] > 3, "the aggregates opened no session beside those of reading and writing"


@pytest.mark.parametrize("phases", ["ONE_PHASE", "TWO_PHASE"])
def test_hopping_windows(make_env, phases):
    t_env = make_env(streaming=True, config={"table.optimizer.agg-phase-strategy": phases})
    matrix = random_rows(3000, 40)
    minute = "TIMESTAMPADD(MINUTE, CAST(id / 1000 AS INT), TIMESTAMP '2024-01-01 00:00:00')"
    source = timed(t_env, view(t_env, v=vectors(matrix)), minute)

    windows = query(
        t_env,
        f"""SELECT window_start, {ALL}
        FROM HOP(TABLE {source}, DESCRIPTOR(at_time), INTERVAL '1' MINUTE, INTERVAL '2' MINUTE)
        GROUP BY window_start, window_end""",
        "window_start",
    ).to_pylist()

    for row, (start, stop) in zip(windows, [(0, 1), (0, 2), (1, 3), (2, 3)], strict=True):
        check(row, matrix[1000 * start : 1000 * stop], 1e-5)


@pytest.mark.parametrize("mini_batches", [False, True])
def test_retractions(make_env, mini_batches):
    """Each key's running sum replaces its earlier one, which the outer aggregates must take out."""
    config = {
        "table.exec.mini-batch.enabled": mini_batches,
        "table.exec.mini-batch.size": 4,
        "table.exec.mini-batch.allow-latency": "1 s",
    }
    t_env = make_env(1, streaming=True, config=config)
    matrix = random_rows(24, 2, dtype=np.float64)
    inner = f"SELECT VEC_SUM(v) AS v FROM {view(t_env, v=vectors(matrix))} GROUP BY MOD(id, 4)"
    flat = "total[1], mean[2], gram[1][2], covariance[1][1], covariance[2][1]"

    with t_env.execute_sql(f"SELECT {flat} FROM (SELECT {ALL} FROM ({inner}))").collect() as changes:
        *earlier, last = changes

    sums = matrix.reshape(6, 4, 2).sum(axis=0)
    covariance = np.cov(sums.T)
    expected = [
        sums[:, 0].sum(),
        sums[:, 1].mean(),
        sums[:, 0] @ sums[:, 1],
        covariance[0, 0],
        covariance[1, 0],
    ]
    assert len(earlier) > 2
    np.testing.assert_allclose(list(last), expected, rtol=1e-10)


def test_over_windows_and_small_inputs_need_no_worker(batch):
    matrix = random_rows(6, 3, dtype=np.float64)
    source = view(batch, v=vectors(matrix))
    rows = query(
        batch,
        f"""SELECT id, VEC_AVG(v) OVER w AS mean, GPU_GRAM(v) OVER w AS gram FROM {source}
        WINDOW w AS (ORDER BY id ROWS BETWEEN 2 PRECEDING AND CURRENT ROW)""",
    ).to_pylist()
    for row in rows:
        window = matrix[max(0, row["id"] - 2) : row["id"] + 1]
        np.testing.assert_allclose(row["mean"], window.mean(axis=0))
        np.testing.assert_allclose(row["gram"], window.T @ window)
    assert len(rows) == 6
    # Two readers, a writer and a committer.
    assert report(batch)["sessions"] == 4
