"""The C kernels that multiply in registers, on wide and narrow vectors, and the cache of compiled kernels."""

import math
import subprocess

import pytest
import torch

from flink_gpu.kernels import host, kmeans, knn_bounds, scatter
from flink_gpu.kernels.score_terms import Terms

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@pytest.fixture(scope="module", autouse=True, params=["this machine's vectors", "any processor's"])
def vectors(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "any processor's":
            patch.setattr(host, "_FLAGS", tuple(flag for flag in host._FLAGS if "march" not in flag))
        host.load.cache_clear()
        if (reason := host.load("scatter.c")[1]) is not None:
            pytest.skip(reason)
        yield
    host.load.cache_clear()


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=dtype)


@DTYPES
@pytest.mark.parametrize("shape", [(8193, 16), (4001, 33), (1025, 128), (1400, 95), (350, 384)])
def test_the_gram_matrix_and_sums_of_shifted_rows(dtype, shape):
    rows, shift = normal(*shape, dtype=dtype) + 100, normal(shape[1], dtype=dtype) + 100
    shifted = (rows - shift).double()
    expected = torch.cat([shifted.T @ shifted, shifted.sum(0, keepdim=True)])
    slack = 20 * torch.finfo(dtype).eps * float(expected.max())
    torch.testing.assert_close(scatter.shifted_sums(rows, shift), expected, rtol=0, atol=slack)
    rows[-1, -1] = math.inf
    assert scatter.shifted_sums(rows, shift).isfinite().sum() == shape[1] * (shape[1] - 1)


@DTYPES
@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize(
    ("rows", "width", "k"), [(70_001, 1, 1), (9001, 9, 33), (1031, 128, 64), (601, 130, 600)]
)
def test_a_round_of_k_means(dtype, offset, rows, width, k):
    points, centers = (
        normal(rows, width, dtype=dtype) + offset,
        normal(k, width, dtype=torch.float64) + offset,
    )
    centers[-1] = centers[0] + 1e-9
    labels = kmeans.direct_distances(points.double(), centers).argmin(dim=1)
    assigner = kmeans.Assigner(centers, dtype)
    assert torch.equal(assigner.labels(points), labels)
    with_ones = torch.cat([points.double(), torch.ones(rows, 1)], dim=1)
    expected = with_ones.new_zeros(k, width + 1).index_add_(0, labels, with_ones)
    torch.testing.assert_close(assigner.sums_and_sizes(points), expected)


@pytest.mark.parametrize("group", [2, 16])
@pytest.mark.parametrize("has_terms", [False, True])
@pytest.mark.parametrize(("queries", "rows", "width"), [(24, 2801, 255), (97, 5003, 35)])
def test_the_bounds_of_a_search(group, has_terms, queries, rows, width):
    corpus, terms = normal(rows, width), Terms(normal(rows).abs(), None, None, None, False)
    if has_terms:
        biases = normal(rows).flip(0)
        biases[:40], corpus[7] = -math.inf, math.nan
        terms = Terms(terms.norms_N, normal(rows), biases, normal(width), True)
    arguments = normal(queries, width), normal(queries).abs(), corpus, terms
    found, expected = torch.zeros(2, queries, knn_bounds.group_count(rows, group) + 2)
    assert knn_bounds._written_on_host(*arguments, found[:, 1:-1], group)
    knn_bounds.write_reference_bounds(*arguments, expected[:, 1:-1], group)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


def test_a_kernel_is_built_once_unless_its_cache_is_damaged_or_open_to_others(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    builds, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *given, **more: builds.append(given) or run(*given, **more))

    def builds_so_far():
        host.HostModule("keys.c")
        return len(builds)

    assert builds_so_far() == 1
    [kept] = tmp_path.rglob("*.so")
    kept.write_bytes(b"")
    assert [builds_so_far(), builds_so_far()] == [2, 2]
    kept.parent.chmod(0o777)
    assert builds_so_far() == 3
