"""Linear algebra on plain float32 tensors, which nothing has repacked."""

from kernels_cpu.matrix import Members, panel_multiplier, tile_count
from kernels_cpu.matrix_float import panel_product
from kernels_cpu.memory import load, load_every, store
from kernels_cpu.native import Pointer, Task, as_floats, inline, share
from kernels_cpu.sizes import LANES
from kernels_cpu.target import current_target

_multiply = panel_multiplier(panel_product, current_target().spare_vectors)


@inline
def batched_product(
    task: Task, output: Pointer, matrices: Pointer, x: Pointer, choices: Pointer, length: Pointer, tokens: int,
    rows: int, columns: int,
) -> None:  # fmt: skip
    """Compute `output[b] = x[b] @ matrices[choices[b]].T`. Each tile of 16 rows is transposed into scratch once."""
    panel, tiles, everyone = as_floats(task.scratch), tile_count(rows), Members(choices, tokens, False)
    for unit in share(task, length[0] * tiles):
        batch, tile = unit // tiles, unit % tiles
        first_row, results = matrices + (choices[batch] * rows + tile * LANES) * columns, output + batch * tokens * rows
        for column in range(columns):
            store(panel + column * LANES, load_every(first_row + column, columns, rows - tile * LANES), LANES)
        operands = task.scratch, columns, x + batch * tokens * columns, columns
        _multiply((results, results, 0, rows), tile, everyone, operands, task.scratch, 0)


@inline
def solve_tri(
    task: Task, output: Pointer, triangles: Pointer, right: Pointer, length: Pointer, size: int, columns: int
) -> None:
    """Solve by forward substitution, with a right-hand side in each lane."""
    tiles = tile_count(columns)
    for unit in share(task, length[0] * tiles):
        batch, left = unit // tiles, columns - unit % tiles * LANES
        start = batch * size * columns + unit % tiles * LANES
        for row in range(size):
            factors, rest = triangles + (batch * size + row) * size, load(right + start + row * columns, left)
            for known in range(row):
                rest -= load(output + start + known * columns, left) * factors[known]
            store(output + start + row * columns, rest / factors[row], left)
