"""The placement of repacked matrices on NUMA nodes.

Linux puts a page on the node of the thread that first writes to it. Relying on that needs no privilege, where `mbind`
does in a container, and gives way to a policy from `numactl`, to a cpuset's memory nodes and to a node that is full.
"""

import ctypes
import mmap

import numpy as np

from kernels_cpu.team import Nodes, running_on

_MIN_BAND_IN_HUGE_PAGES = 8 << 20  # one is 2 MiB and lies on one node, so it would misplace much of a smaller band


def place(nodes: Nodes, buffer: np.ndarray, matrices: int, tiles: int) -> None:
    """Give each node the band of each matrix's tiles that its threads multiply. The buffer must be unwritten."""
    stack = buffer.reshape(matrices, -1)
    ends = [tiles * node // len(nodes) * (stack.shape[1] // tiles) for node in range(len(nodes) + 1)]
    if len(nodes) > 1 and ends[1] < _MIN_BAND_IN_HUGE_PAGES:
        before = buffer.ctypes.data % mmap.PAGESIZE
        extent = ctypes.c_void_p(buffer.ctypes.data - before), ctypes.c_size_t(before + buffer.nbytes)
        ctypes.CDLL(None).madvise(*extent, mmap.MADV_NOHUGEPAGE)  # which fails only where there are no huge pages
    for cpus, start, stop in zip(nodes, ends, ends[1:], strict=False):
        with running_on(cpus):
            stack[:, start : stop : mmap.PAGESIZE] = 0
            stack[:, start:stop][:, -1:] = 0
