"""The Walsh-Hadamard transform, which models with rotated weights apply to their activations."""

from gpullm.graph.ops.views import floats, node
from gpullm.graph.tensor import Tensor

BLOCK_SIZES = tuple(1 << power for power in range(5, 14))
"""The Hadamard block sizes: from the 32 values that kernels keep in registers, to what fits in shared memory."""


def hadamard(x: Tensor, signs: Tensor, block_size: int) -> Tensor:
    """Return the orthonormal Walsh-Hadamard transform of each block of a row of `x * signs`, in Sylvester's order."""
    x, signs = floats("hadamard", x, axes=[2, 3]), floats("hadamard", signs)
    if block_size not in BLOCK_SIZES or x.width % block_size or signs.shape != (x.width,):
        raise ValueError(f"hadamard: {x} and {signs} are not rows of the same blocks of {block_size}")
    return node("hadamard", "F32", x.shape, x, signs, like=x, block_size=block_size)
