import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from flink_gpu.compute.linalg import batch_functions
from flink_gpu.compute.linalg.kmeans import kmeans
from flink_gpu.errors import DataError, NumericalError, UsageError
from tests.linalg.helpers import on_ranks, to_numpy


def cluster(ranks, device, matrix, k, **options):
    return on_ranks(ranks, device, matrix, lambda rows: kmeans(rows, k, **options))


def blobs(count, offset=0.0):
    random = np.random.default_rng(0)
    centers = random.standard_normal((8, 6)) * 20
    return (offset + centers[np.arange(count) % 8] + random.standard_normal((count, 6))).astype(np.float32)


def test_rounds_match_scikit_learn_on_mnist(ranks, device, mnist):
    points = mnist.astype(float)
    start = points[::500]
    expected = KMeans(10, init=start, n_init=1, max_iter=5, tol=0).fit(points)
    found = cluster(ranks, device, points, 10, init=torch.tensor(start), iterations=5)
    assert_allclose(to_numpy(found.centers), expected.cluster_centers_, atol=1e-8)
    assert found.inertia == pytest.approx(expected.inertia_)
    assert found.sizes.tolist() == np.bincount(expected.labels_).tolist()


# Triton's interpreter takes minutes on this much data. The blobs below try the start there.
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.real_card])]
)
def test_its_own_start_is_as_good_as_scikit_learns_on_mnist(device, mnist):
    expected = KMeans(10, n_init=1, random_state=0).fit(mnist)
    assert cluster(1, device, mnist, 10).inertia < 1.01 * expected.inertia_


def test_the_answer_depends_on_neither_ranks_nor_row_order(device):
    points = np.random.default_rng(0).standard_normal((10_000, 3))
    alone = cluster(1, device, points, 5, iterations=4, seed=7)
    for ranks in (2, 3):
        together = cluster(ranks, device, points[::-1].copy(), 5, iterations=4, seed=7)
        assert_allclose(to_numpy(together.centers), to_numpy(alone.centers), atol=1e-12)
    assert not torch.allclose(cluster(1, device, points, 5, iterations=4, seed=8).centers, alone.centers)


@pytest.mark.parametrize("offset", [0, 1e5])
def test_it_finds_separate_blobs_anywhere(device, offset):
    assert cluster(2, device, blobs(4000, offset), 8).sizes.tolist() == [500] * 8


def test_an_empty_cluster_moves_to_the_farthest_row(ranks, device):
    points = np.array([[0.0], [1], [10], [11], [30]])
    found = cluster(ranks, device, points, 3, init=torch.tensor([[0.0], [10], [1000]]))
    assert found.centers.flatten().tolist() == [0.5, 10.5, 30]


def test_what_cannot_be_clustered_is_reported(ranks):
    with pytest.raises(UsageError, match="only 2 rows"):
        cluster(ranks, "cpu", np.eye(2), 3)
    with pytest.raises(DataError, match="only 2 distinct vectors"):
        cluster(ranks, "cpu", np.tile(np.eye(2), (5, 1)), 3)
    with pytest.raises(DataError, match="NaN"):
        cluster(ranks, "cpu", np.array([[1.0], [np.nan], [2]]), 2)
    with pytest.raises(UsageError, match="init has shape"):
        cluster(ranks, "cpu", np.eye(3), 2, init=torch.ones(2, 2))
    with pytest.raises(NumericalError, match="did not converge in 1 iterations"):
        cluster(ranks, "cpu", np.random.default_rng(0).random((100, 2)), 5, max_iterations=1)


def awkward(kind, count):
    """Four tight clusters, as float32 holds them."""
    random = np.random.default_rng(0)
    corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])[np.arange(count) % 4]
    points = corners + random.normal(scale=0.05, size=(count, 2))
    if kind == "outliers":
        points[[5, 6]] = [[1e9, 0], [-1e30, 1e30]]
    points = {
        "coordinates": [48.85, 2.35] + 0.01 * points,
        "large constant": np.column_stack([points, np.full(count, 1e9)]),
        "two far groups": points + 1e5 * corners[:, :1],
        "tiny": 1e-25 * points,
    }.get(kind, points)
    return points.astype(np.float32)


KINDS = ["coordinates", "large constant", "two far groups", "tiny", "outliers"]


def lloyd(points, centers, rounds):
    for _ in range(rounds):
        labels = cdist(points, centers).argmin(axis=1)
        centers = np.array([points[labels == each].mean(axis=0) for each in range(len(centers))])
    distances = cdist(points, centers)
    return centers, distances.argmin(axis=1), np.square(distances.min(axis=1)).sum()


@pytest.mark.parametrize(("count", "dtype"), [(400, "f4"), (160_000, "f4"), (160_000, "f8")])
@pytest.mark.parametrize("kind", KINDS)
def test_rounds_agree_with_float64_on_awkward_data(device, kind, count, dtype):
    if device == "cuda" and count > 400:
        pytest.skip("only the CPU has other code for large tiles")
    points = awkward(kind, count).astype(dtype)
    start = points[[0, 1, 2, 3, 4, 5, 6]].astype(float)
    centers, labels, inertia = lloyd(points.astype(float), start, 3)
    found = cluster(1, device, points, 7, init=torch.tensor(start), iterations=3)
    assert found.sizes.tolist() == np.bincount(labels).tolist()
    assert found.inertia == pytest.approx(inertia, rel=1e-6, abs=0)
    assert np.square(to_numpy(found.centers) - centers).sum() < 1e-10 * inertia / count
    predicted = batch_functions.assign(torch.tensor(points, device=device), centers=found.centers, column="v")
    assert predicted.to_pylist() == labels.tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_its_own_start_finds_awkward_clusters_and_outliers(kind):
    sizes = [1, 1, 9999, 9999, 10_000, 10_000] if kind == "outliers" else [10_000] * 4
    assert sorted(cluster(2, "cpu", awkward(kind, 40_000), len(sizes)).sizes.tolist()) == sizes


def test_identical_rows_are_their_own_centre(device):
    found = cluster(2, device, np.full((1000, 1), 1_000_001, np.float32), 1)
    assert (found.centers.tolist(), found.inertia) == ([[1_000_001]], 0)
