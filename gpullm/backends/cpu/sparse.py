"""The CPU's launchers for the selection of blocks of keys, and for the hashes of n-grams."""

import numpy as np

from gpullm.backends.cpu.operands import array, length, tasks
from gpullm.backends.protocol import Operand
from kernels_cpu.team import Arguments, Launch


def score_blocks(threads: int, output: Operand, q: Operand, *operands: Operand, block_size: int, kept: int) -> Launch:
    """Return the launch that scores blocks. The operands are their keys, the slot table and the spans."""
    sizes = *q.tensor.shape[1:], output.tensor.width, block_size, kept
    arguments: Arguments = *map(array, (output, q, *operands)), length(q), *sizes
    return Launch("sparse.score_blocks", arguments, tasks(threads, output.tensor.size * q.tensor.width))


def select_blocks(
    threads: int, output: Operand, scores: Operand, table: Operand, spans: Operand, *, block_size: int, kept: int
) -> Launch:
    """Return the launch that writes each token's own slot table."""
    tokens, max_blocks = scores.tensor.shape
    pointers = array(output), scores.memory.view(np.int32), array(table), array(spans), length(scores)
    arguments: Arguments = *pointers, max_blocks, output.tensor.size // tokens, block_size, kept
    count = min(tokens, tasks(threads, output.tensor.size))
    return Launch("sparse.select_blocks", arguments, count, scratch_bytes=8 * kept)


def hash_ngrams(threads: int, output: Operand, ngrams: Operand, *tables: Operand, boundary: int) -> Launch:
    """Return the launch that finds each token's rows of an n-gram table."""
    sizes = output.tensor.width, ngrams.tensor.width, boundary
    arguments: Arguments = *map(array, (output, ngrams, *tables)), length(output), *sizes
    return Launch("sparse.hash_ngrams", arguments, tasks(threads, output.tensor.size))
