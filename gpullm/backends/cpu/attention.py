"""The CPU's launchers for RoPE and attention."""

from gpullm.backends import lowering
from gpullm.backends.cpu.operands import FEW_THREADS, array, length, repeating, row_layout, tasks
from gpullm.backends.protocol import Operand
from gpullm.graph import Tensor
from gpullm.quant import FLOAT_TYPES, FORMATS
from kernels_cpu import sizes
from kernels_cpu.team import Arguments, Launch

_MAX_TOKENS_IN_SPLITS = 4  # chosen on a Zen 2 with 2 threads
_USES_OF_A_BLOCK = 8  # by the tiles and heads of a task in prefill attention; chosen on a Zen 3
_TASKS_PER_THREAD = 4
_LATENT_HEADS_IN_A_TASK = 4  # of prefill attention, where the sums of more would not stay in a core's cache


def lower(node: Tensor, threads: int) -> Tensor:
    """Return split-K attention for a decode batch or a few tokens, and otherwise the node itself.

    Split-K does about twice the work of prefill attention, which pays where that would leave half of the threads idle.
    """
    tokens, heads, _ = node.shape
    fills_threads = threads <= FEW_THREADS or 2 * -(-tokens // sizes.LANES) * heads >= threads
    if tokens > _MAX_TOKENS_IN_SPLITS and not node.options["is_decode_batch"] and fills_threads:
        return node
    return lowering.attention_in_splits(node, sizes.SPLITS)


def rope_table(threads: int, output: Operand, positions: Operand, frequencies: Operand, *, magnitude: float) -> Launch:
    """Return the launch that computes each token's cosines and sines."""
    arguments = array(output), array(positions), array(frequencies), length(output), frequencies.tensor.width, magnitude
    return Launch("rope.table", (*arguments, len(positions.tensor.shape) - 1), tasks(threads, output.tensor.size))


def rotate(threads: int, output: Operand, x: Operand, table: Operand, *, neox: bool) -> Launch:
    """Return the launch that applies RoPE from a `rope_table`."""
    arguments = array(output), array(x), array(table), table.tensor.width, *row_layout(x)
    return Launch("rope.rotate", arguments, tasks(threads, x.tensor.size), (neox,))


def attend(
    threads: int,
    output: Operand,
    q: Operand,
    *operands: Operand,
    scale: float,
    softcap: float,
    extras: tuple[str, ...],
    row_length: int,
    latent_size: int,
    **hints: bool,
) -> Launch:
    """Return the launch of prefill attention, or of split-K decode attention.

    The operands are the keys, the values, the slot table, the spans, and then the extras.
    """
    (tokens, heads, size), keys = q.tensor.shape, operands[0].tensor
    is_prefill, given = output.tensor.op == "flash_attn_ext", dict(zip(extras, operands[4:], strict=True))
    # Prefill's tasks differ in length, so it needs more of them.
    wanted = 2 * threads / -(-tokens // sizes.LANES) if is_prefill else threads / tokens / sizes.SPLITS
    if latent_size:  # whose one KV head has work for every thread, even in a short span
        wanted = max(wanted, heads / _LATENT_HEADS_IN_A_TASK if is_prefill else min(threads, heads / sizes.PACK))
    copies = _copies(keys.shape[1], heads, wanted) if threads > FEW_THREADS or latent_size else 1
    kv_heads = keys.shape[1] * copies
    bias: Arguments = (array(given["bias"]), *given["bias"].tensor.shape[1:]) if "bias" in given else (array(q), 0, 0)
    scoring: Arguments = scale, softcap, *repeating(given.get("sinks"), q), *bias, row_length, copies
    arguments: Arguments = *map(array, (output, q, *operands[:4])), length(q), kv_heads, heads // kv_heads, *scoring
    dtypes = (cache.tensor.dtype for cache in operands[:2])
    constants = size, latent_size, *(None if dtype in FLOAT_TYPES else FORMATS[dtype].recipe for dtype in dtypes)
    group = heads // kv_heads
    if is_prefill:
        most = tokens // sizes.LANES * kv_heads // (_TASKS_PER_THREAD * threads)
        tiles = max(1, min(_USES_OF_A_BLOCK // group, most))
        width, scratch_bytes = tiles * sizes.LANES, sizes.prefill_scratch_bytes(size, group, tiles)
        count = -(-tokens // width) * kv_heads
        return Launch("attention_prefill.many_tokens", (*arguments, width), count, constants, scratch_bytes)
    count, scratch_bytes = min(tokens * kv_heads * sizes.SPLITS, 2 * threads), sizes.decode_scratch_bytes(size, heads)
    packs = -(-group // sizes.PACK)
    pack = -(-group // packs)
    return Launch("attention_decode.splits", arguments, count, (*constants, pack), scratch_bytes)


def _copies(kv_heads: int, heads: int, wanted: float) -> int:
    """Return how many equal parts to cut each GQA group into, for at least `wanted` groups if that can be."""
    group = heads // kv_heads
    return next((parts for parts in range(1, group) if group % parts == 0 and kv_heads * parts >= wanted), group)


def merge(threads: int, output: Operand, parts: Operand) -> Launch:
    """Return the launch that merges the partial results of split-K attention."""
    arguments = array(output), array(parts), *row_layout(output)
    return Launch("attention_decode.merge", arguments, tasks(threads, parts.tensor.size))
