"""The part of the memory plan that says which of the CPU's matrices are repacked, and which run from the mapped file.

A repacked matrix is a little faster, but it is the process's own memory. A mapped one is in the page cache, which
processes share, and which the system fills on demand and empties when memory is short.
"""

from collections.abc import Iterable, Mapping

from gpullm.config import EngineConfig
from gpullm.engine.footprint import Footprint, Matrix
from gpullm.errors import UnsupportedError
from gpullm.graph import Tensor
from gpullm.models.weights import extent_of
from gpullm.runtime.persistent_buffers import MappedMatrix

_HUGE_TABLE = 64 << 20  # a smaller one is copied, so that a small model does not depend on its file


def choose_mapped(matrices: Mapping[Tensor, Matrix], spare: int | None, config: EngineConfig) -> frozenset[Tensor]:
    """Return those of the CPU's matrices that stay in the file.

    `spare` is the memory that would be left if all were repacked, or None if a shortage is to be refused.
    """
    mappable = {leaf: matrix for leaf, matrix in matrices.items() if matrix.is_mappable}
    on_demand = {leaf for leaf in matrices if leaf.options.get("is_on_demand")}
    if table := next((leaf for leaf in on_demand if not extent_of(leaf)), None):
        reason = "and the system refused to map it" if config.mmap else "so it needs mmap"
        raise UnsupportedError(f"the tensor {table.name} is read on demand from the mapped file, {reason}")
    if config.repack is False:
        return frozenset(mappable)
    if config.repack or config.mlock:
        return frozenset(on_demand & mappable.keys())
    # A step reads a few rows of a table, so repacking one gains nothing.
    huge = {leaf for leaf, matrix in mappable.items() if matrix.kind == "table" and matrix.size >= _HUGE_TABLE}
    huge |= on_demand & mappable.keys()
    if spare is None or spare + sum(mappable[leaf].size for leaf in huge) >= 0:
        return frozenset(huge)
    # Every token reads every dense matrix, so those would be in memory anyway. Experts are better left to the page
    # cache, which keeps the ones in use, and which gets at least half of the room.
    room, mapped = (spare + sum(matrix.size for matrix in mappable.values())) // 2, set(mappable)
    for leaf, matrix in mappable.items():
        if matrix.kind == "dense" and matrix.size <= room:
            room -= matrix.size
            mapped.remove(leaf)
    return frozenset(mapped)


def mapped_matrices(leaves: Iterable[Tensor], footprint: Footprint) -> dict[Tensor, MappedMatrix]:
    """Return the bytes of matrices that stay in the file, which then stays open."""
    return {
        leaf: MappedMatrix(extent.view(is_sparse=footprint.matrices[leaf].kind == "table"), extent.file)
        for leaf in leaves
        if (extent := extent_of(leaf))
    }
