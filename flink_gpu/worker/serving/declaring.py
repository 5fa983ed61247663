"""How an algorithm is declared, so that Python, SQL and Java can call it by its name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from flink_gpu.compute.fitting.settings import Settings
from flink_gpu.worker.serving.calls import Outcome

Run = TypeVar("Run", bound=Callable[..., Outcome])
Output = Literal["table", "model", "trained"]


@dataclass(frozen=True)
class Algorithm:
    """Its settings are the keywords of `run`, the fields of `config`, and those of any public function."""

    run: Callable[..., Outcome]
    output: Output
    """A table's name, the folder of a model to write, or that of a `trained` one to read."""
    config: type[Settings] | None
    leaves_out: Sequence[str]
    fixed: Mapping[str, Any]
    """`workers`, `restarts` and `clears_card`, where the Python function has no such argument."""


ALGORITHMS: dict[str, Algorithm] = {}


def algorithm(
    output: Output, *, config: type[Settings] | None = None, leaves_out: Sequence[str] = (), **fixed: Any
) -> Callable[[Run], Run]:
    """Declare `run(call, **settings)`, which every rank calls. Tables among the settings are its inputs."""

    def declare(run: Run) -> Run:
        ALGORITHMS[run.__name__] = Algorithm(run, output, config, leaves_out, fixed)
        return run

    return declare
