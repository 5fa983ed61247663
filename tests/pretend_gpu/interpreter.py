"""Triton's interpreter, with products rounded as tensor cores round them, and fast enough to train with."""

import copy
import dataclasses
import os

import numpy as np
import torch

# The mantissa bits that Triton's products lose of each factor.
_LOST_BITS = {"TF32": 13, "TF32x3": 2}
_LARGEST_TILE = 1 << 19


def install(wrap_launch):
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    builder, launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    exact_dot, patch_language = type(builder).create_dot, interpreter._patch_lang
    convert_float = interpreter._convert_float
    patched = set()

    def dot(builder, left, right, total, precision, *rest):
        if left.data.dtype == np.float32:
            mask = np.int32(-1 << _LOST_BITS.get(precision.name, 0))
            left, right = (
                interpreter.TensorHandle((each.data.view(np.int32) & mask).view(np.float32), each.dtype)
                for each in (left, right)
            )
        return exact_dot(builder, left, right, total, precision, *rest)

    def convert(values, source, target, rounding):
        """The interpreter cuts off the bits that bf16 lacks, which shrinks every value. A card rounds."""
        if source.is_fp32() and target.is_bf16() and rounding is None:
            return torch.tensor(values, device="cpu").bfloat16().view(torch.uint16).numpy()
        return convert_float(values, source, target, rounding)

    def patch_once(function):
        """The interpreter would patch the whole language again for each call of a helper."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    def launch_in_few_tiles(executor, *args, **kwargs):
        patched.clear()
        programs, sizes = _merged(executor.fn.__name__, executor.grid[0], kwargs)
        whole = copy.copy(executor)
        whole.grid = (programs, *executor.grid[1:])
        launch(whole, *args, **kwargs | sizes)

    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    type(builder).create_dot, interpreter._patch_lang = dot, patch_once
    interpreter._convert_float = convert
    interpreter.GridExecutor.__call__ = wrap_launch(launch_in_few_tiles)


def _merged(kernel, programs, sizes):
    """Fewer and taller tiles for a large launch. The interpreter's time goes by their number."""
    if kernel == "sum_kernel":
        return programs, {"ROW_TILE": sizes["SUMMED_ROWS"] // 2}
    if kernel in ("label_kernel", "settle_kernel"):
        name, width = "ROW_TILE", 256 if sizes["WIDTH"] > 256 else sizes["WIDTH_TILE"]
        # Two tiles stay, since k-means has no other test of several.
        fewest, widened = 2, {"WIDTH_TILE": width}
    elif "ROWS" in sizes:
        name, width, fewest, widened = "ROWS", sizes["BLOCK"], 1, {}
    else:
        return programs, {}
    rows = sizes[name]
    while programs > fewest and 2 * rows * max(width, 64) <= _LARGEST_TILE:
        programs, rows = -(-programs // 2), 2 * rows
    return programs, {name: rows, **widened}
