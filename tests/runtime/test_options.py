from pathlib import Path

import pytest

import flink_gpu as gpu
from docs.generate import reference_table
from flink_gpu.runtime.options import Options


def test_values_are_parsed_in_flinks_units():
    options = Options(
        {"gpu.memory.limit": "2GB", "gpu.batch.max-delay": "2 s", "gpu.fusion.enabled": "False"}
    )
    assert options["gpu.memory.limit"] == 2 << 30
    assert options["gpu.batch.max-delay"] == 2
    assert options["gpu.fusion.enabled"] is False
    assert options["gpu.cache.host-limit"] is None


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("gpu.devise", "cpu", "Did you mean 'gpu.device'"),
        ("gpu.device", "gpu", "must be 'auto', 'cpu'"),
        ("gpu.memory.limit", "lots", "a size such as"),
        ("gpu.batch.size", "1 tb", "from 1 kb to 64 mb"),
        ("gpu.ring.slots", "0", "positive whole number"),
    ],
)
def test_a_wrong_option_names_the_fix(key, value, message):
    with pytest.raises(gpu.UsageError, match=message):
        Options({key: value})


def test_the_reference_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "configuration.md"
    assert reference_table() in page.read_text(), "run `make docs`"
