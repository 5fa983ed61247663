import shutil

import pytest

import flink_gpu as gpu
from examples import mnist_cnn
from examples.generate_and_train import train as signals

pytestmark = pytest.mark.flink


def test_the_cnn_reaches_95_percent_on_two_workers(t_env, data):
    path = data / "mnist5k" / "mnist_5k.csv.gz"
    assert mnist_cnn.held_out_accuracy(t_env, str(path), workers=2, epochs=2) >= 0.95


@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
def test_a_model_learns_from_the_cpp_generator(t_env):
    table = signals.samples(signals.random_objects(t_env, 1000), signals.compile_library(), "spectrum")
    first, second = gpu.train(table, signals.loop, workers=2)
    assert first["steps"] == second["steps"] == 1000 * signals.RECORDINGS_PER_OBJECT // 256
    assert first["error"] < 0.08
