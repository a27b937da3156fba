"""The kernels of hyper-connections. The residual is `[length[0], streams, width]`."""

from kernels_cpu.arithmetic import sigmoid
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, inline, share
from kernels_cpu.simd import splat
from kernels_cpu.sizes import LANES


@inline
def mix_streams(
    task: Task, output: Pointer, x: Pointer, gates: Pointer, length: Pointer, streams: int, width: int
) -> None:
    """Write the mean over the streams of `x * sigmoid(gates)`."""
    for token in share(task, length[0]):
        for column in range(0, width, LANES):
            total, left = splat(0.0), width - column
            for stream in range(streams):
                at = (token * streams + stream) * width + column
                total += load(x + at, left) * sigmoid(load(gates + at, left))
            store(output + token * width + column, total * (1 / streams), left)


@inline
def add_to_streams(
    task: Task, output: Pointer, x: Pointer, y: Pointer, gates: Pointer, length: Pointer, streams: int, width: int
) -> None:
    """Add a token's row of `y` to each of its streams, times `2 * sigmoid(gate / streams)`."""
    for row in share(task, length[0] * streams):
        weight, added = sigmoid(splat(gates[row] / streams)) * 2.0, y + row // streams * width
        for column in range(0, width, LANES):
            at, left = row * width + column, width - column
            store(output + at, load(x + at, left) + load(added + column, left) * weight, left)
