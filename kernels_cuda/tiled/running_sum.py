"""Running sums of a few integers, in place. It is the first Triton kernel that a card runs, to show that they work."""

import triton
import triton.language as tl


@triton.jit
def running_sum(values: tl.tensor, decode: tl.constexpr, COUNT: tl.constexpr) -> None:
    pointers = values + tl.arange(0, COUNT)
    tl.store(pointers, tl.cumsum(tl.load(pointers)))
