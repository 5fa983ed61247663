import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from flink_gpu.compute.linalg.inputs import METRICS
from flink_gpu.errors import DataError
from tests.linalg.searching import nearest

pytestmark = pytest.mark.parametrize("metric", METRICS)


def search(device, queries, corpus, k, metric, block_rows=1500):
    blocks = iter(torch.from_numpy(corpus).split(block_rows))
    scores, positions = nearest(torch.from_numpy(queries).to(device), blocks, k, metric)
    return scores.cpu().numpy(), positions.cpu().numpy()


def brute_force(queries, corpus, k, metric):
    queries, corpus = queries.astype(float), corpus.astype(float)
    scores = cdist(queries, corpus) if metric == "l2" else queries @ corpus.T
    if metric == "cosine":
        lengths = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(corpus, axis=1))
        scores = scores / np.where(lengths > 0, lengths, 1)
    positions = np.argsort(scores if metric == "l2" else -scores, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(scores, positions, axis=1), positions


def check(device, queries, corpus, k, metric, **options):
    scores, positions = search(device, queries, corpus, k, metric, **options)
    expected_scores, expected_positions = brute_force(queries, corpus, k, metric)
    np.testing.assert_array_equal(positions, expected_positions)
    np.testing.assert_allclose(scores, expected_scores, rtol=1e-9)


def test_sift_neighbours_are_exact(device, data, metric):
    corpus = np.loadtxt(data / "sift5k" / "sift-dataset-5k.tsv", dtype=np.float32)[:, :128].copy()
    queries = np.loadtxt(data / "sift5k" / "sift-query-3.tsv", dtype=np.float32)
    check(device, np.concatenate([queries, corpus[:100]]), corpus, 10, metric)


@given(
    sizes=st.tuples(st.integers(1, 70), st.integers(40, 3000), st.integers(2, 20)),
    k=st.integers(1, 40),
    block_rows=st.sampled_from([37, 1000, 5000]),
    dtypes=st.tuples(*[st.sampled_from([np.float32, np.float64])] * 2),
)
def test_any_sizes_and_types(device, metric, sizes, k, block_rows, dtypes):
    random = np.random.default_rng(sizes)
    queries, corpus = (
        random.standard_normal((n, sizes[2])).astype(t) for n, t in zip(sizes, dtypes, strict=False)
    )
    check(device, queries, corpus, k, metric, block_rows=block_rows)


@pytest.mark.parametrize(("offset", "scale"), [(1000, 1), (0, 1e25), (0, 1e-25)])
def test_values_that_defeat_a_float32_product(device, metric, offset, scale):
    vectors = (offset + scale * np.random.default_rng(0).standard_normal((2520, 16))).astype(np.float32)
    check(device, vectors[:20], vectors[20:], 5, metric)


def test_ties_go_to_the_earlier_row_and_zero_vectors_count(device, metric):
    corpus = np.tile(np.array([[0, 0], [3, 4], [-4, 3]], np.float32), (700, 1))
    check(device, corpus[:3], corpus, 4, metric)


def test_a_corpus_that_only_gets_better(device, metric):
    corpus = np.stack([np.arange(3000), np.full(3000, 3000)], axis=1).astype(np.float32)
    check(device, np.array([[4000, 1]], np.float32), corpus, 3, metric)


def test_nan_matches_nothing_and_a_small_corpus_leaves_places_unfilled(device, metric):
    corpus = np.array([[np.nan, 1], [1, 0], [np.inf, 1], [-1, 1]], np.float32)
    _, positions = search(device, np.array([[1, 0], [np.nan, 0]], np.float32), corpus, 3, metric)
    assert positions.tolist() == [[1, 3, -1], [-1, -1, -1]]


def test_nothing_to_search_or_to_search_for(device, metric):
    vectors = np.ones((2, 3), np.float32)
    assert search(device, vectors, vectors[:0], 1, metric)[1].tolist() == [[-1], [-1]]
    assert search(device, vectors[:0], vectors, 4, metric)[1].shape == (0, 4)


def test_bad_arguments(metric):
    with pytest.raises(DataError, match=r"3 values each.*have 2"):
        nearest(torch.ones(1, 3), [torch.ones(1, 2)], 1, metric)
