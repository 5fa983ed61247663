import numpy as np
import pytest

from flink_gpu import checks
from flink_gpu.compute.embeddings.config import TrainingConfig as EmbeddingConfig
from flink_gpu.compute.recommend.config import TrainingConfig as RecommenderConfig
from flink_gpu.errors import UsageError
from flink_gpu.runtime.options import Options

SIZE_READERS = [
    lambda text: Options({"gpu.memory.limit": text})["gpu.memory.limit"],
    lambda text: EmbeddingConfig(memory_budget=text).memory_budget,
    lambda text: RecommenderConfig(device_budget=text).device_budget,
]


@pytest.mark.parametrize("read", SIZE_READERS)
def test_a_size_is_spelt_alike_everywhere(read):
    spellings = ["1.5 gb", "1.5G", " 1536 MiB ", "1536m", "1572864kb", "1610612736", "1610612736 bytes"]
    assert set(map(read, spellings)) == {3 << 29}
    for wrong in ("", "gb", "-1 gb", "1,5 gb", "1 pb", "1e9"):
        with pytest.raises(UsageError, match="a size such as"):
            read(wrong)


@pytest.mark.parametrize("wrong", [True, 1.0, "1", None, 0, -1, 2**63])
def test_a_count_is_a_whole_number_that_fits_a_long(wrong):
    assert type(checks.check_count(np.int32(3), "k")) is int
    with pytest.raises(UsageError, match="k must be a whole number"):
        checks.check_count(wrong, "k")


@pytest.mark.parametrize("wrong", [True, "1", None, -0.1, float("nan"), float("inf")])
def test_a_number_is_finite_and_not_negative(wrong):
    with pytest.raises(UsageError, match="ridge must be a finite number"):
        checks.check_number(wrong, "ridge")


def test_a_refused_uri_does_not_show_its_credentials():
    with pytest.raises(UsageError, match="not a URI") as refusal:
        checks.check_local_path("s3://key:secret@bucket/graph", "output")
    assert "secret" not in str(refusal.value)
