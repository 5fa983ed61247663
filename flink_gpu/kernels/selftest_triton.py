"""The smallest Triton kernel. It needs all that the others do: a C compiler, ptxas and the driver."""

import triton
import triton.language as tl


@triton.jit
def square(values: tl.tensor, COUNT: tl.constexpr) -> None:
    places = values + tl.arange(0, COUNT)
    tl.store(places, tl.load(places) * tl.load(places))
