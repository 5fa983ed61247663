"""`make` and `flink-gpu doctor` name a torch that the driver and the card can run."""

import os
import subprocess

import pytest

from flink_gpu.runtime import builds
from tests.conftest import ROOT

CU126, CU128 = (f"https://download.pytorch.org/whl/{name}" for name in ("cu126", "cu128"))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Puts on the path an nvidia-smi that tells of this CUDA version and these cards."""

    def install(cuda, *capabilities):
        script = tmp_path / "nvidia-smi"
        summary = f"| NVIDIA-SMI 580.65   Driver Version: 580.65   CUDA Version: {cuda} |"
        script.write_text(
            f"#!/bin/sh\n[ $# = 0 ] && echo '{summary}' || printf '%s\\n' {' '.join(capabilities)}\n"
        )
        script.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    return install


@pytest.mark.parametrize(
    ("cuda", "cards", "expected"),
    [
        ("13.0", ["9.0"], builds.Build(13)),
        ("13.2", ["7.5", "12.0"], builds.Build(13)),
        ("12.4", ["8.0"], builds.Build(12, CU126)),
        ("13.0", ["7.0", "9.0"], builds.Build(12, CU126)),
        ("12.8", ["10.0"], builds.Build(12, CU128)),
        ("11.8", ["8.0"], None),
    ],
)
def test_the_driver_and_the_oldest_card_decide(machine, cuda, cards, expected):
    machine(cuda, *cards)
    assert builds.for_this_machine() == expected


@pytest.mark.parametrize(("cuda", "card", "extra"), [("13.0", "9.0", "cuda13"), ("12.2", "7.0", "cuda12")])
def test_make_installs_that_build(machine, cuda, card, extra):
    machine(cuda, card)
    command = ["make", "--dry-run", "--always-make", ".venv/installed"]
    planned = subprocess.run(
        command, cwd=ROOT, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True
    ).stdout
    before, _, after = planned.partition("--editable")
    assert after.startswith(f' ".[{extra}]"')
    assert (f'--index-url {CU126} "torch>=2.11,<2.17"' in before) == (extra == "cuda12")
