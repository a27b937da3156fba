"""The choice of where tensor parallelism cuts a model. It is read from the graph, so no architecture need say.

A matmul is cut along its columns if each slice of its input can be computed by itself, from slices of other weights.
That holds for the matmul after attention, and for the last of a feed-forward or of its experts.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from gpullm import quant
from gpullm.errors import UnsupportedError
from gpullm.graph import Tensor
from gpullm.runtime.splits.slicing import Cut, needs, splits_blocks

_VECTOR = 32  # kernels pad a row to a multiple of this
_MAX_SUGGESTED_RANKS = 16


class Cuts(NamedTuple):
    """Every rank's cut of each tensor that is sharded."""

    columns: dict[Tensor, list[Cut]]  # of the matrices whose matmuls are summed over the ranks
    vocabularies: dict[Tensor, list[Cut]]  # of the matrices with a row for each token
    states: dict[str, list[Cut]]  # by name. Ranks have the same KV head if they share its queries.


def choose_cuts(nodes: Sequence[Tensor], shares: Sequence[float], *, blocks: int, vocabulary: int) -> Cuts:
    """Return the cuts for the nodes of graphs that read every weight, in proportion to `shares`.

    If there are none, raise an `UnsupportedError` that says what would work.
    """
    if any(node.definition.is_recurrent for node in nodes):
        raise UnsupportedError('recurrent layers cannot be cut by rows; split_mode="layer" works for this model')
    matmuls = [node for node in nodes if node.definition.is_matmul and node.input("matrix").layer in range(blocks)]
    matmuls = [
        node for node in matmuls if _states_under(node.input("x"), Cut(-1, 0, node.input("x").width)) is not None
    ]
    cuts = _cut_columns(matmuls, shares)
    if isinstance(cuts, Tensor):
        counts = range(2, _MAX_SUGGESTED_RANKS + 1)
        able = [str(count) for count in counts if isinstance(_cut_columns(matmuls, [1] * count), Cuts)]
        block = quant.block_values(cuts.dtype)
        rules = "between heads" + f" and between its blocks of {block} columns" * (block > 1)
        rules += " and between Hadamard blocks" * any(node.op == "hadamard" for node in nodes)
        instead = f"Equal shares on {', '.join(able)} ranks would work, and so would" if able else "Use"
        raise UnsupportedError(
            f'{cuts} cannot be cut for {len(shares)} ranks, since cuts must fall {rules}. {instead} split_mode="layer"'
        )
    for matrix in (node.input("matrix") for node in nodes if node.op in ("get_rows", "mul_mat")):
        if matrix.shape[0] == vocabulary >= len(shares) and matrix.layer not in (None, *range(blocks)):
            cuts.vocabularies[matrix] = next(_divisions(-2, vocabulary, 1, shares))
    return cuts


def _cut_columns(matmuls: Sequence[Tensor], shares: Sequence[float]) -> Cuts | Tensor:
    """Return the cuts of these matmuls' columns, or else the matrix that cannot be cut."""
    cuts = Cuts({}, {}, {})
    for matrix, x, *_ in (matmul.inputs for matmul in matmuls):
        block = quant.block_values(matrix.dtype)
        # The finest division is the most even one.
        units = [unit for unit in range(block, x.width // len(shares) + 1, block) if x.width % unit == 0]
        units.sort(key=lambda unit: unit % _VECTOR > 0)
        for division in (one for unit in units for one in _divisions(-1, x.width, unit, shares)):
            found = [states for cut in division if (states := _states_under(x, cut)) is not None]
            if len(found) == len(division):
                by_name = {name: [each[name] for each in found] for name in found[0]}
                if all(cuts.states.get(name, own) == own for name, own in by_name.items()):  # layers may share a cache
                    cuts.columns[matrix] = division
                    cuts.states.update(by_name)
                    break
        else:
            return matrix
    return cuts


def _divisions(axis: int, size: int, unit: int, shares: Sequence[float]) -> Iterator[list[Cut]]:
    count = size // unit
    for rounded in (round, math.ceil):
        ends = spread([rounded(count * end / sum(shares)) for end in accumulate(shares)], count)
        yield [Cut(axis, start * unit, stop * unit) for start, stop in pairwise([0, *ends])]


def _states_under(node: Tensor, cut: Cut, feeds_attention: bool = False) -> dict[str, Cut] | None:
    """Return the cuts of the cache that a slice takes, or None if it cannot be computed from slices alone.

    A QK-norm across all heads is the exception: every rank computes it in full, with its projection, and takes a slice.
    """
    if node.definition.is_persistent:
        return None if splits_blocks(node, cut) else {node.name: cut} if node.op == "state" else {}
    if (wanted := needs(node, cut)) is None:
        return {} if feeds_attention and node.definition.is_norm else None
    states: dict[str, Cut] = {}
    # Attention's bias is small, and may be sliced after it was computed.
    for source, own in zip(node.inputs[:3], wanted, strict=False):
        if own:
            if (found := _states_under(source, own, feeds_attention or node.definition.is_attention)) is None:
                return None
            states |= found
    return states


def spread(ends: Sequence[int], count: int) -> list[int]:
    """Return the ends of runs that cover `count` things, moved as little as leaves no run empty.

    There must be enough things.
    """
    moved: list[int] = []
    for at, end in enumerate(ends):
        moved.append(min(max(end, moved[-1] + 1 if moved else 1), count - (len(ends) - 1 - at)))
    return moved
