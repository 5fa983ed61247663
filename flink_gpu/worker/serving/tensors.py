"""Stored models that take and give tensors: a weight matrix, a `torch.export` file and an ONNX file."""

from __future__ import annotations

import io
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from flink_gpu.compute.linalg.batch_functions import project
from flink_gpu.errors import DataError, SetupError, StorageError, UsageError
from flink_gpu.runtime.error_text import first_line
from flink_gpu.runtime.types import SqlType, schema_from_json
from flink_gpu.storage.paths import AnyPath, as_path, locate
from flink_gpu.storage.table_rows import is_dense
from flink_gpu.worker.inference import refuse_training_graph
from flink_gpu.worker.serving import SHARED_PATH, Columns
from flink_gpu.worker.session import logger

_ANY_ROWS = (1, 2**31)
_ONNX_TYPES = {"float": "float32", "double": "float64"}


def _read(file: AnyPath) -> io.BytesIO:
    try:
        return io.BytesIO(locate(file).read_bytes())
    except FileNotFoundError:
        raise StorageError(f"{file} does not exist. {SHARED_PATH}") from None
    except OSError as failure:
        raise StorageError(f"{file} cannot be read: {failure.strerror}. {SHARED_PATH}") from None


class WeightMatrix:
    """`vectors @ weights`, with the weights of a .npy file: at `path`, or given as `contents`."""

    def __init__(
        self,
        inputs: Columns,
        outputs: Columns,
        device: torch.device,
        path: str = "The weights",
        version: str = "",
        contents: bytes | None = None,
    ) -> None:
        [(self._column, vectors)] = schema_from_json(inputs).items()
        if not (is_dense(vectors) and pa.types.is_list(vectors.arrow)):
            raise UsageError(f"Column {self._column!r} is {vectors.text}, but weights multiply vectors.")
        file = as_path(path)
        try:
            weights = np.lib.format.read_array(_read(file) if contents is None else io.BytesIO(contents))
        except ValueError as failure:
            raise StorageError(
                f"{file} is not a .npy file of numbers ({failure}). Write it with numpy.save."
            ) from None
        if weights.ndim not in (1, 2) or weights.dtype.kind not in "biuf" or not weights.size:
            raise DataError(
                f"{file} holds {weights.dtype} values of shape {weights.shape}. Save real weights of shape "
                "(length of a vector, length of a result)."
            )
        [result] = schema_from_json(outputs).values()
        single = vectors.dtype == result.dtype == np.float32
        weights = np.ascontiguousarray(weights, np.float32 if single else np.float64)
        self._weights = torch.tensor(weights, device=device).reshape(len(weights), -1)
        self._result = result

    def __call__(self, vectors: torch.Tensor) -> torch.Tensor:
        return _as_declared(project(vectors, weights=self._weights, column=self._column), self._result)


class _Example(NamedTuple):
    """What a program takes as one input. A size that may vary is not an int."""

    shape: Sequence[Any]
    dtype: torch.dtype


class _Program(ABC):
    """A stored computation. Batches are cut and padded to the sizes that it was exported for."""

    _examples: list[_Example]
    _fewest: int
    _most: int

    def __init__(self, path: AnyPath, inputs: Columns, outputs: Columns, kind: str) -> None:
        self._path = path
        self._inputs, self._outputs = schema_from_json(inputs), schema_from_json(outputs)
        for name, type_ in self._inputs.items():
            if not (is_dense(type_) or type_.is_nested_array):
                raise UsageError(f"Column {name!r} is {type_.text}, but {kind} works on numbers and vectors.")

    @abstractmethod
    def _compute(self, arguments: list[torch.Tensor]) -> Any:
        """A tensor for each output: alone, in a sequence or by name."""

    def _require_inputs(self, examples: Sequence[_Example | None]) -> None:
        self._examples = [example for example in examples if example is not None and example.shape]
        if not len(examples) == len(self._examples) == len(self._inputs):
            raise UsageError(
                f"{self._path} takes {len(examples)} arguments, but the model has the inputs "
                f"{list(self._inputs)}. Export it with one tensor, rows first, for each input."
            )

    def __call__(self, *columns: torch.Tensor) -> tuple[torch.Tensor, ...]:
        arguments = [
            self._as_example(*each) for each in zip(columns, self._examples, self._inputs, strict=True)
        ]
        rows = len(columns[0])
        step = min(rows, self._most)
        with torch.no_grad():
            parts = [
                self._run([a[start : start + step] for a in arguments]) for start in range(0, rows, step)
            ]
        results = (torch.cat(pieces) for pieces in zip(*parts, strict=True))
        return tuple(map(_as_declared, results, self._outputs.values()))

    def _as_example(self, column: torch.Tensor, example: _Example, name: str) -> torch.Tensor:
        """The column in the example's type and shape, such as 784 values as 1 x 28 x 28."""
        if isinstance(column, list):
            raise DataError(f"Column {name!r} holds arrays of several shapes, or NULLs. Give all one shape.")
        shape = example.shape[1:]
        if all(isinstance(size, int) for size in shape):
            if (width := math.prod(column.shape[1:])) != math.prod(shape):
                raise DataError(
                    f"Column {name!r} has {width} values in a row, but {self._path} was exported for rows "
                    f"of shape {tuple(shape)}."
                )
            column = column.reshape(len(column), *shape)
        if column.is_floating_point() and not example.dtype.is_floating_point:
            raise UsageError(f"Column {name!r} holds floats, but {self._path} takes {example.dtype}.")
        # A copy, since the program may write to what is a ring slot.
        return column.to(example.dtype, copy=True)

    def _run(self, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        rows = len(arguments[0])
        if (missing := self._fewest - rows) > 0:
            arguments = [torch.cat([a, a[-1:].expand(missing, *a.shape[1:])]) for a in arguments]
        result = self._compute(arguments)
        if isinstance(result, Mapping):
            result = [result[name] for name in self._outputs] if set(self._outputs) <= set(result) else result
        results = list(result) if isinstance(result, (tuple, list)) else [result]
        if len(results) != len(self._outputs) or not all(
            isinstance(each, torch.Tensor) and each.shape[:1] == arguments[0].shape[:1] for each in results
        ):
            raise DataError(
                f"{self._path} does not return the outputs {list(self._outputs)}. It must return one tensor, "
                "rows first, for each: alone, in a tuple, or in a dict under these names."
            )
        return [each[:rows] for each in results]


class ExportedProgram(_Program):
    """A `torch.export` file."""

    def __init__(
        self, path: str, version: str, inputs: Columns, outputs: Columns, device: torch.device
    ) -> None:
        from torch.export.passes import move_to_device_pass

        super().__init__(file := as_path(path), inputs, outputs, "an exported program")
        contents = _read(file)
        try:
            program = torch.export.load(contents)
        except Exception as failure:
            raise StorageError(
                f"{file} cannot be loaded by torch {torch.__version__} ({first_line(failure)}). Write it "
                "with torch.export.save."
            ) from None
        examples = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
        given = map(examples.get, program.graph_signature.user_inputs)
        self._require_inputs(
            [_Example(each.shape, each.dtype) if torch.is_tensor(each) else None for each in given]
        )
        self._fewest, self._most = _row_bounds(self._examples[0].shape[0], program.range_constraints)
        self._module = move_to_device_pass(program, device).module()
        refuse_training_graph(self._module, str(file))

    def _compute(self, arguments: list[torch.Tensor]) -> Any:
        return self._module(*arguments)


class OnnxModel(_Program):
    """An ONNX file. Its outputs are taken by name where they have the declared names, and else in order."""

    def __init__(
        self, path: str, version: str, inputs: Columns, outputs: Columns, device: torch.device
    ) -> None:
        try:
            import onnxruntime
        except ModuleNotFoundError:
            raise SetupError(
                "ONNX models need onnxruntime. Install flink-gpu[onnx] on every TaskManager."
            ) from None

        super().__init__(file := as_path(path), inputs, outputs, "an ONNX model")
        providers: list[Any] = ["CPUExecutionProvider"]
        if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0, "use_tf32": 0}))
        elif device.type == "cuda":
            logger.warning("flink-gpu: %s runs on the CPU. Install onnxruntime-gpu to use %s.", file, device)
        settings = onnxruntime.SessionOptions()
        # Idle threads would spin on the cores that pack the next batch.
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        location = locate(file)
        # From a path, it also finds the weights that a large model keeps in files beside it.
        source = (
            str(location) if isinstance(location, Path) and location.is_file() else _read(file).getvalue()
        )
        try:
            self._session = onnxruntime.InferenceSession(source, settings, providers)
        except Exception as failure:
            raise StorageError(f"{file} cannot be loaded as an ONNX model ({first_line(failure)}).") from None
        taken = self._session.get_inputs()
        self._names = [each.name for each in taken]
        if set(self._names) == set(self._inputs):
            self._names = list(self._inputs)
            taken = sorted(taken, key=lambda each: self._names.index(each.name))
        self._require_inputs(list(map(_onnx_example, taken)))
        rows = self._examples[0].shape[0]
        self._fewest, self._most = (rows, rows) if isinstance(rows, int) else _ANY_ROWS
        given = [each.name for each in self._session.get_outputs()]
        self._wanted = list(self._outputs) if set(self._outputs) <= set(given) else given

    def _compute(self, arguments: list[torch.Tensor]) -> Any:
        feed = {name: each.cpu().numpy() for name, each in zip(self._names, arguments, strict=True)}
        results = self._session.run(self._wanted, feed)
        return [torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in results]


def _onnx_example(taken: Any) -> _Example | None:
    name = taken.type.removeprefix("tensor(").removesuffix(")")
    dtype = getattr(torch, _ONNX_TYPES.get(name, name), None)
    return _Example(taken.shape, dtype) if isinstance(dtype, torch.dtype) else None


def _row_bounds(rows: Any, ranges: Mapping[Any, Any]) -> tuple[int, int]:
    """The fewest and most rows that a program takes at once."""
    if isinstance(rows, int):
        return rows, rows
    allowed = ranges[rows.node.expr]
    return max(int(allowed.lower), 2), int(min(allowed.upper, 2**31))


def _as_declared(result: torch.Tensor, type_: SqlType) -> torch.Tensor:
    """Flatten each row's values into a vector, or into a number where there is one."""
    if type_.is_vector:
        return result.reshape(len(result), -1)
    return result.reshape(-1) if result.numel() == len(result) and type_.dtype is not None else result
