"""Giving a user's torch module the weights that were stored for it."""

from collections.abc import Mapping

from torch import Tensor, nn

from flink_gpu.errors import UsageError


def restore_module(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise UsageError(
            f"The stored weights do not fit this {type(module).__name__}. "
            f"Build the module as it was built for training.\n{error}"
        ) from error
