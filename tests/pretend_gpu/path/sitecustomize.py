"""On PYTHONPATH, this gives every Python process the pretend GPU, workers included."""

from tests.pretend_gpu import runtime

runtime.install()
