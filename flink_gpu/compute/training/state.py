"""The state of models, optimizers and plain values, as bytes that load without pickle."""

from __future__ import annotations

import json
import random
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from flink_gpu.distributed.torch_internals import is_sharded, layer_versions, unwrap, with_layer_versions
from flink_gpu.errors import UsageError

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "bytes": bytes}


def has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the CPU. A sharded tensor is gathered, for which every rank must call this."""
    gathered: Any = tensor.detach()
    if is_sharded(gathered):
        gathered = gathered.full_tensor()
    return gathered.to("cpu", copy=True, memory_format=torch.contiguous_format)


def encode(name: str, value: Any) -> bytes:
    """A safetensors file that holds `value`, or its state_dict. Equal values give equal bytes."""
    tensors: dict[str, torch.Tensor] = {}

    def keep(tensor: torch.Tensor) -> str:
        key = str(len(tensors))
        tensors[key] = whole(tensor)
        return key

    def describe(item: Any, path: str) -> Any:
        if isinstance(item, np.generic):
            item = item.item()
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, torch.Tensor) and item.layout == torch.strided:
            return {"tensor": keep(item)}
        if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
            return {"array": keep(torch.from_numpy(item.copy()))}
        if isinstance(item, Mapping):
            pairs = [[describe(key, path), describe(each, f"{path}[{key!r}]")] for key, each in item.items()]
            node = {"counter" if isinstance(item, Counter) else "dict": pairs}
            if (versions := layer_versions(item)) is not None:
                node["versions"] = describe(versions, path)
            return node
        for kind, sequence in _SEQUENCES.items():
            if isinstance(item, sequence):
                return {kind: [describe(each, f"{path}[{index}]") for index, each in enumerate(item)]}  # type: ignore
        raise UsageError(
            f"A checkpoint cannot hold {path}, which is a {type(item).__name__}.\n"
            "Pass objects with a state_dict, dense tensors, arrays, numbers, strings or collections of them."
        )

    layout = describe(unwrap(value).state_dict() if has_state(value) else value, name)
    tensors["layout"] = torch.frombuffer(bytearray(json.dumps(layout).encode()), dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def decode(content: bytes) -> Any:
    tensors = safetensors.torch.load(content)

    def build(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        kind, body = next(iter(node.items()))
        if kind in ("tensor", "array"):
            return tensors[body] if kind == "tensor" else tensors[body].numpy()
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(build, body))
        pairs = {build(key): build(value) for key, value in body}
        if "versions" in node:
            return with_layer_versions(pairs, build(node["versions"]))
        return Counter(pairs) if kind == "counter" else pairs

    return build(json.loads(tensors["layout"].numpy().tobytes()))


def restore(target: Any, state: Any) -> None:
    """Load `state` into an object. A checkpoint holds whole tensors, which are sharded here if need be."""
    target = unwrap(target)
    if isinstance(target, nn.Module):
        for key, current in target.state_dict().items():
            if key in state:
                state[key] = _shard_like(current, state[key])
    elif isinstance(target, torch.optim.Optimizer):
        parameters = dict(enumerate(each for group in target.param_groups for each in group["params"]))
        for index, moments in state["state"].items():
            for key, moment in moments.items():
                moments[key] = _shard_like(parameters.get(index), moment)
    target.load_state_dict(state)


def _shard_like(model: Any, value: Any) -> Any:
    if not is_sharded(model) or getattr(value, "shape", None) != model.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, model.device_mesh, model.placements, src_data_rank=None).to(model.device)


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def generator_states(device: torch.device) -> dict[str, Any]:
    states = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    return states | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def restore_generators(states: Mapping[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"].clone())
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"].clone(), device)
