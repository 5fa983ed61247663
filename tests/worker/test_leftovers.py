"""No job's torch flags reach another job."""

import pickle
import sys

import pyarrow as pa
import pytest

from tests.support.sessions import open_session, own_pool, run_alone, stage

pytestmark = pytest.mark.torch_internals
ROW = pa.record_batch({"x": [1.0]})
SETTINGS = {
    "old switches": """
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = False
torch.backends.cuda.enable_flash_sdp(False)
torch.set_default_dtype(torch.float64)
torch.set_num_threads(7)
torch.set_grad_enabled(False)
""",
    "new switches": "torch.backends.fp32_precision = 'tf32'",
    "both": """
torch.set_float32_matmul_precision('medium')
torch.backends.cuda.matmul.fp32_precision = 'ieee'
""",
}
READING = """repr((
    torch.backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision(),
    torch.backends.cudnn.benchmark,
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.flash_sdp_enabled(), torch.get_default_dtype(),
    torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.mkldnn.matmul.fp32_precision,
))"""


def running(code, answer="''"):
    def fn(_):
        import torch

        exec(code, {"torch": torch})
        return [eval(answer, {"torch": torch})]

    return fn


def answer(fn, keywords, **needs):
    with open_session(ROW.schema, [stage(fn, ["x"], {"y": "STRING"})], keywords=keywords, **needs) as session:
        found = session.call(ROW)["y"][0].as_py()
        session.request({"type": "end"})
    return found, session.metrics["workerPid"]


@pytest.fixture(scope="module")
def pool():
    with own_pool() as keywords:
        yield keywords


@pytest.mark.parametrize("name", SETTINGS)
def test_a_function_or_a_loop_leaves_the_worker_as_it_found_it(pool, tmp_path, name):
    read, change = running("", READING), running(SETTINGS[name])
    before = answer(read, pool)
    answer(change, pool)
    assert answer(read, pool) == before
    run_alone(change, tmp_path, keywords=pool)
    assert answer(read, pool, exclusive=True) == before


def test_flags_that_are_set_as_torch_is_first_imported_are_put_back_too():
    with own_pool() as pool:
        _, pid = answer(running(SETTINGS["old switches"]), pool)
        assert answer(running("", "str(torch.get_default_dtype())"), pool) == ("torch.float32", pid)


def test_a_job_that_starts_meanwhile_gets_another_worker_and_the_same_job_does_not(pool):
    dtype = running("", "str(torch.get_default_dtype())")
    changing = stage(running(SETTINGS["old switches"]), ["x"], {"y": "STRING"})
    with open_session(ROW.schema, [changing], keywords=pool | {"job": "first"}) as first:
        first.call(ROW)
        assert answer(dtype, pool | {"job": "second"})[0] == "torch.float32"
        assert answer(dtype, pool | {"job": "first"}) == ("torch.float64", first.metrics["workerPid"])
        first.request({"type": "end"})


def test_a_constructor_or_a_module_that_sets_a_flag_has_it_in_every_job(pool, tmp_path):
    class Setting:
        def __init__(self):
            import torch

            torch.set_default_dtype(torch.float64)

        def __call__(self, _):
            return [str(sys.modules["torch"].get_default_dtype())]

    (tmp_path / "doubles.py").write_text("import torch\ntorch.set_default_dtype(torch.float64)\n")
    importing = running("import doubles", "str(torch.get_default_dtype())")
    for fn, needs in ((Setting, {}), (importing, {"paths": [str(tmp_path)]})):
        assert [answer(fn, pool, **needs)[0] for _ in range(2)] == ["torch.float64"] * 2


def test_a_function_that_names_torchs_switches_can_be_sent():
    import torch

    from flink_gpu.runtime import pickling

    def reading():
        return torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32

    assert pickle.loads(pickling.dumps(reading))() == reading()
