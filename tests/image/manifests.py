"""The files that the manual shows."""

import re
from pathlib import Path

import yaml

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language="yaml"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (DOCS / page).read_text())


def kubernetes_objects(*kinds):
    found = [item for block in blocks("kubernetes.md") for item in yaml.safe_load_all(block)]
    return [item for item in found if not kinds or item["kind"] in kinds]


def operator_pod(deployment, role):
    """A FlinkDeployment's pod template for "jobManager" or "taskManager", merged as the operator does."""
    return merged(deployment["spec"]["podTemplate"], deployment["spec"][role].get("podTemplate", {}))


def merged(common, own):
    """Lists are merged by position, not by name."""
    if isinstance(common, dict):
        return common | {key: merged(common.get(key), value) for key, value in own.items()}
    if isinstance(common, list):
        return [*map(merged, common, own), *common[len(own) :], *own[len(common) :]]
    return own
