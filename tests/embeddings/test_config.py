import pytest

from flink_gpu.compute.embeddings.config import PRESETS, TrainingConfig
from flink_gpu.errors import UsageError


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"preset": "slow"}, "fast, best"),
        ({"model": "rescal"}, "complex, distmult"),
        ({"dim": 0}, "at least 1"),
        ({"dim": 7}, "even dim"),
        ({"dim": 8.5}, "must be a whole number"),
        ({"epochs": True}, "must be a whole number"),
        ({"learning_rate": 0}, "above 0"),
        ({"n3": float("nan")}, "finite"),
        ({"uniform_fraction": 2}, "at most 1"),
        ({"margin": 1}, "no margin"),
        ({"temperature": 1}, "only to loss='self_adversarial'"),
        ({"sampler": "all", "negatives": 5}, "Leave out negatives"),
        ({"sampler": "uniform", "uniform_fraction": 0.5}, "no effect"),
        ({"model": "dot", "relation_loss": 1}, "ignores relations"),
        ({"chunks": 5, "batch_size": 4}, "fewer chunks"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(UsageError, match=message):
        TrainingConfig.create(**settings)


def test_settings_override_a_preset():
    config = TrainingConfig.create("best", dim=64, epochs=None, model="Dot", sampler="all")
    assert (config.dim, config.epochs, config.model) == (64, PRESETS["best"]["epochs"], "dot")


@pytest.mark.parametrize("preset", [None, *PRESETS])
@pytest.mark.parametrize("size", [(2, 1), (135, 5216), (14505, 272115), (10**6, 5 * 10**6), (10**8, 10**9)])
def test_filling_in_is_final(preset, size):
    config = TrainingConfig.create(preset).for_graph(*size)
    assert config.for_graph(*size) == config


def test_defaults_follow_the_graph():
    small, medium, large = (
        TrainingConfig().for_graph(*size) for size in ((135, 5216), (14505, 272115), (10**6, 5 * 10**6))
    )
    assert small.sampler == "all" != medium.sampler
    assert small.batch_size < medium.batch_size < large.batch_size
    assert small.epochs > medium.epochs
    assert small.n3 < medium.n3 > large.n3
