import pytest


@pytest.fixture(scope="session")
def environments(make_env):
    """The shared environments of these tests, by mode. Their views and models have distinct names."""
    return {mode: make_env(streaming=mode == "streaming") for mode in ("batch", "streaming")}


@pytest.fixture
def batch(environments):
    return environments["batch"]


@pytest.fixture
def streaming(environments):
    return environments["streaming"]


@pytest.fixture(params=["batch", "streaming"])
def either(request, environments):
    return environments[request.param]
