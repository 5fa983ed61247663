import copy
import weakref

import pytest
import torch
from torch import nn

from flink_gpu.errors import UsageError
from tests.training.gangs import alone, global_steps, loss_of, network, samples, sgd, together, train_alone

pytestmark = pytest.mark.torch_internals


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))

    def forward(self, images):
        left, right = self.body(images).transpose(2, 3).chunk(2, dim=1)
        return images + torch.cat([left * right, right.sin()], dim=1)


class Language(nn.Module):
    """Attention, a list of layers and tied weights, each of which limits how it can be sharded."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16, dropout=0) for _ in range(2))
        self.head = nn.Linear(8, 11)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden)


def convolutions(device):
    torch.manual_seed(0)
    images = torch.randn(8, 4, 16, 16, dtype=torch.float64, device=device)
    return nn.Sequential(*(Residual() for _ in range(5))).to(device, torch.float64), images


def gradients(model, inputs, passes=1):
    loss = model(inputs).square().mean()
    for remaining in reversed(range(passes)):
        loss.backward(retain_graph=remaining > 0)
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("passes", [1, 2])
def test_gradients_are_equal_and_the_budget_decides_what_is_swapped(device, passes):
    def loop(ctx):
        reports = []
        for budget in (0, "300kb", "1 GiB"):
            model, images = convolutions(device)
            offload = ctx.offload(model, budget, parameters=False)
            torch.testing.assert_close(gradients(model, images, passes), expected)
            assert offload.peak_activation_bytes <= offload.budget
            reports.append((offload.bytes_swapped, offload.peak_activation_bytes))
        return reports

    expected = gradients(*convolutions(device), passes)
    (everything, _), (some, kept), (nothing, peak) = alone(loop, stream=[], device=device)
    # A block saves three tensors as large as its input, under several views each. The loss is outside.
    assert everything == peak == 5 * 3 * 8 * 4 * 16 * 16 * 8
    assert nothing == 0 < some == everything - kept


def test_swapped_tensors_are_really_released(device):
    def loop(ctx):
        model = nn.Sequential(*(nn.Tanh() for _ in range(6)))
        outputs = []
        for layer in model:
            layer.register_forward_hook(
                lambda _, __, output: outputs.append(weakref.ref(output.untyped_storage()))
            )
        ctx.offload(model, 2 * 4096)
        result = model(torch.ones(1024, requires_grad=True, device=device))
        return [storage() is not None for storage in outputs], result.sum().item()

    alive, _ = alone(loop, stream=[], device=device)
    # On a GPU the last copy may still hold its source.
    assert alive[:3] == [False] * 3 and alive[4:] == [True] * 2


def test_the_handle_covers_code_outside_the_model(device):
    def loop(ctx):
        values = torch.rand(1024, requires_grad=True, device=device)
        with ctx.offload(nn.Identity(), 0) as offload:
            values.exp().sum().backward()
        torch.testing.assert_close(values.grad, values.exp())
        return offload.bytes_swapped

    assert alone(loop, stream=[], device=device) == 4096


def test_the_model_its_copies_and_the_account_can_be_returned(device):
    class Local(nn.Tanh):
        pass

    def loop(ctx):
        model = Local()
        offload = ctx.offload(model, 0)
        model(torch.ones(1024, requires_grad=True, device=device))
        return model, copy.deepcopy(model), offload

    model, twin, offload = alone(loop, stream=[], device=device)
    assert isinstance(model, Local) and torch.equal(twin(torch.ones(1)), torch.ones(1).tanh())
    assert offload.bytes_swapped == 4096


@pytest.mark.parametrize("length", [4, 1024])
def test_overwriting_a_saved_tensor_is_still_an_error(length):
    def loop(ctx):
        with ctx.offload(nn.Identity(), "1mb"):
            torch.rand(length, requires_grad=True).exp().add_(1).sum().backward()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        alone(loop, stream=[])


@pytest.mark.real_card
def test_parameters_go_to_the_host_when_they_exceed_the_budget(processes, device):
    def loop(ctx):
        model, plain = Language().double(), Language().to(device, torch.float64)
        plain.load_state_dict(model.state_dict())
        offload = ctx.offload(model, "20kb")
        tokens = torch.randint(11, (16, 6), device=device)
        actual = [gradient.full_tensor().to(device) for gradient in gradients(model, tokens)]
        torch.testing.assert_close(actual, gradients(plain, tokens))
        places = {parameter.to_local().device.type for parameter in model.parameters()}
        size = sum(parameter.nbytes for parameter in plain.parameters())
        return places, offload.parameter_bytes / size, offload.activation_bytes > 0, len(offload.units) > 3

    assert together(processes, 1, loop, stored=samples(0), device=device) == [({"cpu"}, 3, True, True)]


def test_sharded_ranks_match_one_worker_on_an_uneven_last_step(processes):
    def loop(ctx):
        return sgd(ctx, 8, wrap=lambda model: ctx.offload(model, 0) and ctx.data_parallel(model))

    # torch caches what it knows of a rank's shards, so such a process serves no other gang.
    for _ in range(2):
        results = together(processes, 2, loop, stored=samples(35))
        expected = train_alone(global_steps(ids for ids, _ in results))
        torch.testing.assert_close([weights for _, weights in results], [expected] * 2)
        assert processes.kept(2) == []
    together(processes, 2, lambda ctx: sgd(ctx, 8), stored=samples(35))
    assert processes.kept(2) == [0, 1]


def test_a_sharded_checkpoint_resumes_with_any_number_of_workers(processes, tmp_path):
    def run(workers, folder, budget):
        def loop(ctx):
            model = network()
            ctx.offload(model, budget)
            optimizer = torch.optim.Adam(model.parameters(), 0.1)
            ctx.resume(model=model, optimizer=optimizer)
            for batch in ctx.batches(12 // workers):
                optimizer.zero_grad()
                loss_of(model, batch).backward()
                optimizer.step()
                if ctx.step == 2 and workers == 2:
                    ctx.checkpoint(model=model, optimizer=optimizer)
                    break
            return ctx.state_dict(model)

        return together(processes, workers, loop, stored=samples(48), folder=tmp_path / folder)[0]

    run(2, "parts", 0)
    torch.testing.assert_close(run(3, "parts", 0), run(1, "whole", "1gb"))


def too_late(ctx, model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ctx.offload(model, 0)
    optimizer.step()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (too_late, "Make the optimizer after that call"),
        (lambda ctx, model: ctx.offload(ctx.data_parallel(model), 0), "before wrapping the model"),
        (lambda ctx, model: ctx.offload(model, "plenty"), "'4 gb', not 'plenty'"),
        (lambda ctx, model: ctx.offload(model, 0) and model, r"Return ctx.state_dict\(model\)"),
    ],
)
def test_misuse_is_named(processes, misuse, message):
    with pytest.raises(UsageError, match=message):
        together(processes, 1, lambda ctx: misuse(ctx, network()), stored=samples(0))
