"""The CPU's launchers for matmuls, and for the other kernels that read matrices."""

from gpullm.backends import lowering
from gpullm.backends.cpu.operands import FEW_THREADS, array, entry_size, length, repeating, row_layout, tasks
from gpullm.backends.protocol import Operand
from gpullm.graph import Tensor
from gpullm.quant import FORMATS
from kernels_cpu import sizes
from kernels_cpu.target import current_target
from kernels_cpu.team import Arguments, Launch

_MULTIPLIES_PER_TASK = 1 << 16  # chosen on a Zen 2 with 2 threads
_FEWEST_MULTIPLIES = 1 << 14  # in a task for a thread that would be idle: about a microsecond of a mat-vec
_EVEN_SHARE = 8  # units of work for each thread, from which one more or less matters little


def lower(node: Tensor) -> Tensor:
    """Return a matmul with int8 activations if its weights are quantized, and with many tokens sorted by expert."""
    node = lowering.heads_as_experts(node)
    matrix, x, *_ = node.inputs
    if (recipe := FORMATS[matrix.dtype].recipe).codes:
        width, bounds_quads = x.width // sizes.SLICE * sizes.RECORD_BYTES, sizes.bounds_quads(recipe.code_range)
        node = lowering.with_staged_activations(node, "quantize", "I8", width, bounds_quads=bounds_quads)
    if node.definition.is_expert_matmul and not lowering.streams_weights(node, max_tokens=1):
        return lowering.with_route(node, (matrix.shape[0] + 1 + 2 * node.rows,), sharing=node.rows // x.rows)
    return node


def quantize(threads: int, output: Operand, x: Operand, *, bounds_quads: bool) -> Launch:
    """Return the launch that quantizes activations to int8."""
    arguments = array(output), array(x), length(x), entry_size(x)
    return Launch("matrix_integer.quantize", arguments, tasks(threads, x.tensor.size), (bounds_quads,))


def route(threads: int, output: Operand, ids: Operand, *, experts: int, sharing: int) -> Launch:
    """Return the launch that sorts the pairs of a token and an expert by expert."""
    return Launch("matrix.route", (array(output), array(ids), length(ids), ids.tensor.width, sharing, experts), 1)


def mul_mat(threads: int, output: Operand, matrix: Operand, x: Operand, *others: Operand, bands: int) -> Launch:
    """Return the launch of a mat-vec or a mat-mat, on a matrix that lies on `bands` NUMA nodes.

    The others are any experts' ids or route, and then any addend.
    """
    node = output.tensor
    named = dict(zip(node.input_names, (matrix, x, *others), strict=True))
    routing = named.get("ids")
    arguments: Arguments = (
        array(output),
        *repeating(named.get("addend"), output),
        matrix.memory,
        array(x),
        length(x),
        *matrix.tensor.shape[-2:],
        _expert_bytes(matrix),
    )
    work, tiles = node.size * matrix.tensor.width, -(-node.width // sizes.LANES)
    count = tasks(threads, work, _MULTIPLIES_PER_TASK)
    if threads > FEW_THREADS:
        count = max(count, min(threads, work // _FEWEST_MULTIPLIES))
    # Two tokens still wait for memory. With more, AVX2 has too few registers to decode weights as they stream past.
    is_pair = node.shape[0] == node.rows == 2 and not routing and bool(FORMATS[matrix.tensor.dtype].recipe.codes)
    if is_pair or lowering.streams_weights(node, max_tokens=1):
        choice = (array(routing), node.shape[1], node.rows // x.tensor.rows) if routing else (length(x), 0, 1)
        constants = _streams(threads, tiles, matrix), *[2] * is_pair
        return _on_tiles("mat_vec", matrix, (*arguments, *choice, bands), _round_up(count, bands), *constants)
    groups = (array(routing), matrix.tensor.shape[0]) if routing else (length(x), 0)
    chunks = 1 if routing else _token_chunks(threads, tiles, node.rows)
    return _on_tiles("mat_mat", matrix, (*arguments, *groups, bands, chunks), _round_up(count, bands * chunks))


def _streams(threads: int, tiles: int, matrix: Operand) -> int:
    """Return how many tiles a mat-vec reads side by side. Many threads fill the memory bus with one each."""
    # A float's running sum waits for its last addition, so there are at least two.
    fewest = 1 if FORMATS[matrix.tensor.dtype].recipe.codes else 2
    streams = max(current_target().reading.streams, fewest) if matrix.is_tiled else fewest  # or rows are streams
    return 1 if threads > FEW_THREADS and tiles < _EVEN_SHARE * threads * streams else streams


def _token_chunks(threads: int, tiles: int, tokens: int) -> int:
    """Return how many chunks a mat-mat cuts its tokens into. Each unpacks every tile, so it is the fewest that do."""

    def duration(chunks: int) -> float:
        return -(-tiles * chunks // threads) * (tokens / chunks + sizes.TOKENS_TO_UNPACK)

    choices = range(1, min(threads, -(-tokens // sizes.TOKEN_BLOCK)) + 1)
    shortest = min(map(duration, choices))
    return next(chunks for chunks in choices if duration(chunks) <= 1.05 * shortest)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def get_rows(threads: int, output: Operand, matrix: Operand, indexes: Operand) -> Launch:
    """Return the launch that dequantizes some rows of a matrix."""
    arguments = array(output), matrix.memory, array(indexes), *row_layout(output)
    # Any row of a table that is read on demand may wait for the disk, and each thread can wait for one.
    is_slow = matrix.tensor.options.get("is_on_demand")
    count = tasks(threads, indexes.tensor.size, 1) if is_slow else tasks(threads, output.tensor.size)
    return _on_tiles("get_rows", matrix, arguments, count)


def batched(threads: int, output: Operand, matrices: Operand, x: Operand, choices: Operand) -> Launch:
    """Return the launch of a batched float32 matmul."""
    node, columns = output.tensor, x.tensor.width
    arguments: Arguments = *map(array, (output, matrices, x, choices)), length(x), *node.shape[1:], columns
    count = tasks(threads, node.size * columns, _MULTIPLIES_PER_TASK)
    return Launch("linear.batched_product", arguments, count, scratch_bytes=columns * sizes.PANEL_BYTES_PER_COLUMN)


def solve_tri(threads: int, output: Operand, triangles: Operand, right: Operand) -> Launch:
    """Return the launch that solves lower triangular systems."""
    arguments: Arguments = array(output), array(triangles), array(right), length(right), *right.tensor.shape[1:]
    return Launch("linear.solve_tri", arguments, tasks(threads, triangles.tensor.size * right.tensor.width))


def _expert_bytes(matrix: Operand) -> int:
    """Return the distance between the matrices of a stack. In a file, other rows may lie between them."""
    tensor = matrix.tensor
    experts = tensor.rows // tensor.shape[-2]
    if matrix.is_tiled:
        return len(matrix.memory) // experts
    return (len(matrix.memory) - tensor.nbytes // experts) // max(1, experts - 1)


def _on_tiles(kernel: str, matrix: Operand, arguments: Arguments, count: int, *constants: int) -> Launch:
    recipe, panel_bytes = FORMATS[matrix.tensor.dtype].recipe, matrix.tensor.width * sizes.PANEL_BYTES_PER_COLUMN
    module = "matrix_integer" if recipe.codes else "matrix_float"
    return Launch(f"{module}.{kernel}", arguments, count, (recipe, matrix.is_tiled, *constants), panel_bytes)
