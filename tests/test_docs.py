"""The manual's examples run as they are written."""

import re
from pathlib import Path

import pytest

import flink_gpu as gpu

ROOT = Path(__file__).parent.parent


@pytest.mark.flink
@pytest.mark.parametrize("page", ["README.md", "docs/functions.md", "docs/persist.md"])
def test_a_pages_python_blocks_run_in_order(page, make_env, monkeypatch):
    monkeypatch.setattr(gpu, "environment", make_env, raising=False)
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / page).read_text())
    assert blocks
    exec("\n".join(blocks), {"__name__": "__main__"})


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
