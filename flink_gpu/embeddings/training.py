"""`train` and `split`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from flink_gpu.compute.embeddings import ranks, splitting, trainer
from flink_gpu.compute.embeddings.config import CUSTOM_MODEL, TrainingConfig
from flink_gpu.compute.embeddings.decoders import make_decoder
from flink_gpu.embeddings.arguments import PathLike, allows_cpu, check_edges, listed, local_path
from flink_gpu.embeddings.model import Model
from flink_gpu.embeddings.progress import TrainingDisplay
from flink_gpu.errors import UsageError

if TYPE_CHECKING:
    from pyflink.table import Table


def train(
    edges: Table,
    model: str | torch.nn.Module | None = None,
    *,
    validation: Table | None = None,
    known: Sequence[Table] = (),
    output: PathLike | None = None,
    preset: str | None = None,
    resume: bool = False,
    warm_start: PathLike | None = None,
    device: str | None = None,
    workers: int = 1,
    progress: bool | None = None,
    **settings: Any,
) -> Model:
    """Train a vector for each entity and relation, now, in one Flink job.

    Args:
        edges: Columns `head` and `tail`, and optionally `relation` and `weight`.
        model: "complex" (the default), "distmult", "dot", "transe", "rotate", or a torch module. A module's
            `forward(head, relation)` returns query vectors, or `forward(head, relation, tail)` scores.
        validation: Edges that are ranked after each epoch. The best epoch's vectors are kept.
        known: Other true edges, such as the test split. They are not learnt from; they only do not count
            against a validation rank.
        output: A folder for the model and its checkpoint, as the TaskManager sees it.
        preset: "fast" or "best". Other settings override it.
        resume: Go on from the checkpoint in `output`, if there is one.
        warm_start: A model's folder. Names that it knows start from its vectors.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`. Unset, the option `gpu.device`.
        progress: Whether to show progress. Unset, only in a terminal or notebook.
        settings: Fields of `TrainingConfig`, such as `dim`, `epochs` and `seed`.
    """
    from flink_gpu.operators.environment import check_count
    from flink_gpu.operators.gang import run_gang

    if check_count(workers, "workers") > 1:
        raise UsageError(
            f"Embeddings train on one worker, so workers={workers} cannot be used. Leave it out."
        )
    module = model if isinstance(model, torch.nn.Module) else None
    if model == CUSTOM_MODEL:
        raise UsageError("For a decoder of your own, pass its torch module: model=MyDecoder().")
    config = TrainingConfig.create(preset, model=model if module is None else CUSTOM_MODEL, **settings)
    make_decoder(config.model, module)
    trainer.check_request(
        config, has_validation=validation is not None, has_output=output is not None, resume=resume
    )
    inputs = {"edges": edges} if validation is None else {"edges": edges, "validation": validation}
    for index, table in enumerate(listed(known)):
        if validation is None:
            raise UsageError("known only filters the ranking of validation edges. Pass validation too.")
        inputs[f"known[{index}]"] = table
    for name, table in inputs.items():
        check_edges(table, name)
    body = partial(
        ranks.train,
        config=config,
        module=module,
        output=None if output is None else local_path(output, "output"),
        resume=resume,
        warm_start=None if warm_start is None else local_path(warm_start, "warm_start"),
        may_use_cpu=allows_cpu(edges, device),
    )
    with TrainingDisplay(progress) as display:
        result = run_gang(
            body,
            name="embeddings.train",
            inputs=inputs,
            workers=1,
            device=device,
            # Bad data or a diverging loss would only fail again.
            restarts=0,
            on_event=lambda _, event: display.show(event),
        )
    return Model(result.values[0])


def split(
    edges: Table, ratios: Sequence[float] = (0.9, 0.05, 0.05), *, seed: int = 0
) -> tuple[Table, Table, Table]:
    """Split edges into training, validation and test tables, now, on the client.

    Copies of an edge stay together, and every name keeps a training edge. The rows' order does not matter.
    """
    from flink_gpu.operators.flow import bridge_of
    from flink_gpu.operators.interchange import from_arrow, to_arrow

    check_edges(edges, "edges")
    splitting.check_ratios(ratios)
    parts = splitting.split_edges(to_arrow(edges), ratios, TrainingConfig(seed=seed).seed)
    training, validation, test = (from_arrow(bridge_of(edges).t_env, part) for part in parts)
    return training, validation, test
