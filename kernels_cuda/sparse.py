"""The launchers of the kernels that choose what a token reads: blocks of keys, and rows of an n-gram table."""

import torch

from kernels_cuda.launches import C_TYPES, Argument, RawKernel, RawLaunch, across

MAX_INDEXER_SIZE = 512
"""The largest key of a block that a team of lanes holds in registers. Its size must also be a multiple of 4."""

_THREADS = 256  # one for each bin of `select_blocks`
_BLOCKS_AT_ONCE = _THREADS // 8  # in `score_blocks`
_ENOUGH_SHARES = 1024  # of all tokens' blocks, to fill a card


def score_blocks(
    output: torch.Tensor, length: torch.Tensor, q: torch.Tensor, keys: torch.Tensor, *table_and_spans: torch.Tensor,
    block_size: int, kept: int,
) -> RawLaunch:  # fmt: skip
    """Return the launch that scores the blocks of each token that has more than it keeps."""
    (tokens, heads, size), max_blocks = q.shape, output.shape[1]
    kernel = RawKernel("score_blocks", (("KEY", C_TYPES[keys.dtype]), ("SIZE", size)))
    shares = min(-(-max_blocks // _BLOCKS_AT_ONCE), -(-_ENOUGH_SHARES // tokens))
    arguments: tuple[Argument, ...] = output, q, keys, *table_and_spans, length, heads, max_blocks, block_size, kept
    return RawLaunch(kernel, (tokens, shares), _THREADS, arguments)


def select_blocks(
    output: torch.Tensor, length: torch.Tensor, scores: torch.Tensor, *table_and_spans: torch.Tensor, block_size: int,
    kept: int,
) -> RawLaunch:  # fmt: skip
    """Return the launch that writes each token's own slot table. `length` counts the tokens."""
    tokens, max_blocks = scores.shape
    sizes = max_blocks, len(output) // tokens, block_size, kept
    return RawLaunch(
        RawKernel("select_blocks"), (tokens,), _THREADS, (output, scores, *table_and_spans, length, *sizes)
    )


def hash_ngrams(
    output: torch.Tensor, length: torch.Tensor, ngrams: torch.Tensor, *tables: torch.Tensor, boundary: int
) -> RawLaunch:
    """Return the launch that finds each token's rows of an n-gram table."""
    tokens, heads = output.shape
    arguments: tuple[Argument, ...] = output, ngrams, *tables, length, heads, ngrams.shape[1], boundary
    return across(RawKernel("hash_ngrams"), tokens, heads, *arguments)
