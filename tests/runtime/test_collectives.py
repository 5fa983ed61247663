import pytest
import torch

from tests.support.ranks import run_ranks

pytestmark = pytest.mark.torch_internals


@pytest.mark.parametrize("size", [1, 3])
def test_collectives_with_uneven_and_empty_parts(size, device):
    def body(group):
        mine = torch.full((group.rank, 2), float(group.rank), device=device)
        strided = torch.full((2, 2), group.rank + 1.0, device=device).T
        return (
            group.all_reduce(strided).tolist(),
            group.broadcast(torch.tensor([group.rank], device=device), root=size - 1).item(),
            [part.tolist() for part in group.all_gather(mine)],
            group.all_gather_objects({"rank": group.rank}),
        )

    total = size * (size + 1) / 2
    expected = (
        [[total, total]] * 2,
        size - 1,
        [[[rank, rank]] * rank for rank in range(size)],
        [{"rank": rank} for rank in range(size)],
    )
    assert run_ranks(size, body) == [expected] * size
