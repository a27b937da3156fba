"""Operands as the CPU's kernels take them, and the number of tasks to cut a call into."""

import math

import numpy as np

from gpullm.backends.protocol import Operand

# NumPy has no bfloat16, so the kernels take uint16 to mean that.
ELEMENTS = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16, "I32": np.int32}

FEW_THREADS = 8
"""With more threads than this, kernels give up some of one thread's speed for work that divides more evenly."""

# Chosen on a Zen 2 with 2 threads.
_VALUES_PER_TASK = 8192  # of a row kernel: about 2 µs, below which a task costs more to hand out than to run
_TASKS_PER_THREAD = 8  # enough for the others to cover for a thread that falls behind


def tasks(threads: int, work: int, work_per_task: int = _VALUES_PER_TASK) -> int:
    """Return the number of tasks to cut so much work into.

    Each task restarts its prefetching, so only large calls get several a thread.
    """
    small_tasks = work // work_per_task
    if small_tasks < threads:
        return max(1, small_tasks)
    return threads * max(1, min(small_tasks // (8 * threads), _TASKS_PER_THREAD))


def array(operand: Operand) -> np.ndarray:
    """Return an operand's memory as a flat array of its element type, or of bytes for a quantized format."""
    return operand.memory.view(ELEMENTS.get(operand.tensor.dtype, np.uint8))


def length(operand: Operand) -> np.ndarray:
    """Return the one-element array that says how many of an operand's leading entries are in use."""
    return operand.length.view(np.int32)


def entry_size(operand: Operand) -> int:
    """Return the number of values in one entry of an operand's first axis."""
    return math.prod(operand.tensor.shape[1:])


def row_layout(operand: Operand) -> tuple[np.ndarray, int, int]:
    """Return the entries in use, the rows in an entry, and the values in a row."""
    return length(operand), math.prod(operand.tensor.shape[1:-1]), operand.tensor.width


def repeating(other: Operand | None, stand_in: Operand) -> tuple[np.ndarray, int]:
    """Return a second operand and its number of rows.

    Zero rows mean that there is none, and that the pointer is not used.
    """
    return (array(other), other.tensor.rows) if other else (array(stand_in), 0)
