import shutil

import pytest
import torch

from flink_gpu.errors import SetupError, UsageError
from flink_gpu.kernels import nvrtc, sparse_update
from flink_gpu.kernels.sparse_update import RULES, SparseOptimizer
from tests.support.host_cuda import KERNELS, SOURCE, HostBuild


@pytest.fixture(scope="module")
def host_build(tmp_path_factory):
    if shutil.which("g++") is None:
        pytest.skip("running the CUDA source on the CPU needs g++")
    return HostBuild(tmp_path_factory.mktemp("native"))


def steps(rows=11, width=45):
    generator = torch.Generator().manual_seed(1)
    start = torch.randn(rows, width, generator=generator)
    # The last two rows are never listed.
    return start, [
        (
            torch.randint(rows - 2, (count,), generator=generator),
            torch.randn(count, width, generator=generator),
        )
        for count in (20, 1, 7)
    ]


def expected_table(rule, start, updates):
    """torch.optim, fed by autograd through a sparse nn.Embedding."""
    table = torch.nn.Embedding.from_pretrained(start.clone(), freeze=False, sparse=True)
    squares = torch.zeros(len(start), 1)
    optimizers = {"adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam, "sgd": torch.optim.SGD}
    optimizer = optimizers.get(rule, torch.optim.SGD)(list(table.parameters()), lr=0.1)
    for ids, gradients in updates:
        optimizer.zero_grad()
        (table(ids) * gradients).sum().backward()
        if rule == "rowwise_adagrad":
            dense = table.weight.grad.to_dense()
            squares += dense.square().mean(1, keepdim=True)
            table.weight.grad = dense / (squares.sqrt() + 1e-10)
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
    return table.weight.detach()


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("rule", RULES)
def test_matches_torch_optim(device, rule, native):
    start, updates = steps()
    optimizer = SparseOptimizer(start.to(device, copy=True), rule, 0.1, native=native)
    for ids, gradients in updates:
        optimizer.step(ids.to(device), gradients.to(device, copy=True))
    assert optimizer.fallback is None or (device == "cpu" and not shutil.which("cc"))
    torch.testing.assert_close(optimizer.table.cpu(), expected_table(rule, start, updates))


@pytest.mark.parametrize("width", [1, 16, 20])
def test_a_large_step_on_a_cpu_does_not_depend_on_the_threads(width, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    start = sparse_update.zeros(70_000, width, torch.device("cpu")).normal_(generator=generator)
    ids = torch.randint(900, (4000,), generator=generator) * 77
    gradients, tables = torch.randn(4000, width, generator=generator), []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        optimizer = SparseOptimizer(start.clone(), "adagrad", 0.1)
        for _ in range(2):
            optimizer.step(ids, gradients.clone())
        tables.append(optimizer.table)
        assert torch.equal(sparse_update.take_rows(start, ids), start[ids])
    assert torch.equal(*tables)
    torch.testing.assert_close(tables[0], expected_table("adagrad", start, [(ids, gradients)] * 2))


def test_rows_are_summed_by_id_and_strays_refused():
    values, ids = torch.arange(6.0).view(3, 2), torch.tensor([2, 0, 2])
    assert sparse_update.sum_rows(values, ids, 3).tolist() == [[2, 3], [0, 0], [4, 6]]
    with pytest.raises(IndexError):
        sparse_update.sum_rows(values, ids, 2)
    with pytest.raises(IndexError):
        sparse_update.take_rows(values, ids + 1)


@pytest.mark.parametrize("rule", RULES)
def test_cuda_source_matches_torch_optim_on_the_host(host_build, rule):
    start, updates = steps()
    optimizer = SparseOptimizer(start.clone(), rule, 0.1)
    for ids, gradients in updates:
        optimizer.step_natively(host_build, ids, gradients.clone())
    torch.testing.assert_close(optimizer.table, expected_table(rule, start, updates))


@pytest.mark.parametrize("rule", RULES)
def test_merging_in_a_fixed_shape_matches_torch_optim(rule, monkeypatch):
    start, updates = steps()
    optimizer = SparseOptimizer(start.clone(), rule, 0.1, native=False)
    owners = torch.empty(len(start), dtype=torch.int32)
    monkeypatch.setattr(optimizer, "_merge", lambda *step: sparse_update.merge_in_fixed_shape(*step, owners))
    for ids, gradients in updates:
        optimizer.step(ids, gradients.clone())
    torch.testing.assert_close(optimizer.table, expected_table(rule, start, updates))


def test_first_use_check_tells_right_kernels_from_wrong(host_build):
    class ForgetsRepeats:
        def launch(self, kernel, threads, *arguments):
            if kernel != "merge_gradients":
                host_build.launch(kernel, threads, *arguments)

    cpu = torch.device("cpu")
    assert sparse_update.disagreement(host_build, cpu) is None
    assert "adagrad update disagrees" in sparse_update.disagreement(ForgetsRepeats(), cpu)


def test_a_failed_build_is_a_logged_fallback(monkeypatch, caplog):
    def refuse(name, device):
        raise SetupError("no compiler")

    monkeypatch.setattr(nvrtc, "load", refuse)
    kernels, reason = sparse_update._checked_kernels.__wrapped__(torch.device("cuda", 0))
    assert kernels is None and "no compiler" in reason
    assert "run in torch" in caplog.text


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
def test_nvrtc_compiles_every_kernel(capability):
    pytest.importorskip("cuda.bindings.nvrtc")
    cubin = nvrtc.compile_cubin(SOURCE.name, capability)
    assert cubin.startswith(b"\x7fELF") and len(KERNELS) == 2 + len(RULES)
    assert all(name.encode() in cubin for name in KERNELS)


def test_a_compile_error_carries_the_log(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    (tmp_path / "bad.cu").write_text("__global__ void f() { missing_name; }")
    monkeypatch.setattr(nvrtc, "source_path", lambda name: tmp_path / name)
    with pytest.raises(SetupError, match="missing_name"):
        nvrtc.compile_cubin("bad.cu", (9, 0))


def test_an_empty_step_changes_nothing(device):
    optimizer = SparseOptimizer(torch.ones(3, 2, device=device), "adam")
    optimizer.step(torch.empty(0, dtype=torch.int64, device=device), torch.empty(0, 2, device=device))
    assert optimizer.table.eq(1).all() and optimizer.state["steps"] == 0


@pytest.mark.parametrize("stray", [-1, 3])
def test_an_id_outside_the_table_changes_nothing(stray):
    optimizer = SparseOptimizer(torch.ones(3, 2))
    with pytest.raises(IndexError):
        optimizer.step(torch.tensor([0, stray]), torch.ones(2, 2))
    assert optimizer.table.eq(1).all()


def test_unknown_rule():
    with pytest.raises(UsageError, match="rowwise_adagrad"):
        SparseOptimizer(torch.ones(3, 2), "rmsprop")
