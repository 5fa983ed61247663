"""How an algorithm is declared: by the Python function whose arguments it takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from flink_gpu.worker.serving.calls import Outcome

Run = TypeVar("Run", bound=Callable[..., Outcome])
Output = Literal["table", "model", "trained"]


@dataclass(frozen=True)
class Algorithm:
    """Its settings are the keywords of the `python` function, of `run` and of the `config`."""

    run: Callable[..., Outcome]
    python: str
    """The public function, as `module:name` under `flink_gpu`."""
    output: Output
    """A table's name, the folder of a model to write, or that of a `trained` one to read."""
    config: type | None
    leaves_out: Sequence[str]
    fixed: Mapping[str, Any]
    """`workers`, `restarts` and `clears_card`, where the Python function has no such argument."""


ALGORITHMS: dict[str, Algorithm] = {}


def algorithm(
    python: str, output: Output, *, config: type | None = None, leaves_out: Sequence[str] = (), **fixed: Any
) -> Callable[[Run], Run]:
    """Declare `run(call, **settings)`, which every rank calls. Tables among the settings are its inputs."""

    def declare(run: Run) -> Run:
        ALGORITHMS[run.__name__] = Algorithm(run, python, output, config, leaves_out, fixed)
        return run

    return declare
