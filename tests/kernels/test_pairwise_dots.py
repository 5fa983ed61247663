import pytest
import torch

from flink_gpu.kernels.pairwise_dots import in_torch, pairwise_dots


@pytest.mark.parametrize("function", [pairwise_dots, in_torch])
@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 1, 4), (3, 2, 1), (5, 17, 16), (2, 35, 37)])
def test_dots_and_gradients_match_einsum(function, shape, device):
    generator = torch.Generator().manual_seed(0)
    vectors = torch.randn(shape, generator=generator).to(device).requires_grad_()
    lower = torch.ones(shape[1], shape[1], dtype=torch.bool, device=device).tril(-1)
    found, expected = function(vectors), torch.einsum("bid,bjd->bij", vectors, vectors)[:, lower]
    expected = torch.nn.functional.pad(expected, (0, -expected.shape[1] % 16))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    upstream = torch.randn(found.shape, generator=generator).to(device)
    gradients = [torch.autograd.grad(dots, vectors, upstream) for dots in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
