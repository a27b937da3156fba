"""The tables in which a format reaches the quantizing kernels, so that one kernel serves many formats.

They are made from an entry of `gpullm.quant.encodings`, which says what each setting means.
"""

from typing import Any

import numpy as np

from kernels_cpu.sizes import LANES

# The settings, which are float32 even where they count.
VALUES, GROUP, BYTES, ANCHOR, SCALE_TYPE = range(5)
LOWEST_LEVEL, HIGHEST_LEVEL, ROUND_BELOW, ROUND_ABOVE, LIFT = range(5, 10)
LOWEST_SUB_SCALE, HIGHEST_SUB_SCALE, LARGEST_SUB_SCALE, SUB_SCALE_ZERO = range(10, 14)  # all zero without sub-scales
THRESHOLD_COUNT, TARGET_COUNT = range(14, 16)
THRESHOLDS, LEVELS, CODES, TARGETS = range(16, 80, 16)  # each starts a list; a target is two entries

_ANCHORS = ("magnitude", "mean", "peak", "range")
MAGNITUDE, MEAN, PEAK, RANGE = range(4)
_SCALE_TYPES = ("F16", "E8M0", "E4M3")
F16, E8M0, E4M3 = range(3)

# The packing, which is int32. For each byte it has the number of terms, and then these for each term.
NUMBER, SHIFT, MASK, WEIGHT, TERM_CELLS = range(5)  # the weight's cell holds a float32

# The grid, which is int32. The last three of these say where its lists start. Magnitudes and halves are float32, and a
# point's pair is the indexes of its two halves.
HAS_PARITY, POINT_SIZE, POINT_COUNT, HALF_COUNT, MAGNITUDES, HALVES, PAIRS, GRID_HEADER = range(8)
GRID_UNIT = 8  # values whose signs go together
_MAX_HALVES = 81


def settings(encoding: Any) -> np.ndarray:
    """Return the float32 table of a format's sizes, levels and search targets."""
    table = np.zeros(TARGETS + 2 * len(encoding.targets), np.float32)
    runs = {
        VALUES: (encoding.values, encoding.group, len(encoding.packing)),
        ANCHOR: (_ANCHORS.index(encoding.anchor), _SCALE_TYPES.index(encoding.scale_type)),
        LOWEST_LEVEL: (encoding.levels[0], encoding.levels[-1], *encoding.rounding),
        THRESHOLD_COUNT: (len(encoding.thresholds), len(encoding.targets)),
        THRESHOLDS: encoding.thresholds,
        LEVELS: encoding.levels[:16],  # without thresholds, only the first is read
        CODES: encoding.codes[:16],
        TARGETS: np.ravel(encoding.targets),
    }
    if sub_scales := encoding.sub_scales:
        runs[LOWEST_SUB_SCALE] = sub_scales[0], sub_scales[-1], encoding.largest_sub_scale, encoding.sub_scale_zero
    for start, entries in runs.items():
        table[start : start + len(entries)] = entries
    return table


def packing(encoding: Any) -> np.ndarray:
    """Return the int32 table that says how each byte of a block is summed from bit fields."""
    cells = []
    for terms in encoding.packing:
        cells.append(len(terms))
        for *whole_numbers, weight in terms:
            cells += [*whole_numbers, int(np.float32(weight).view(np.int32))]
    return np.array(cells, np.int32)


def grid(points: np.ndarray, *, has_parity: bool) -> np.ndarray:
    """Return the int32 table of a grid's points."""
    halves, pairs = np.unique(points.reshape(2 * len(points), -1), axis=0, return_inverse=True)
    assert len(halves) <= _MAX_HALVES
    starts = np.cumsum([GRID_HEADER, points.size, halves.size])
    header = [has_parity, points.shape[1], len(points), len(halves), *starts]
    return np.concatenate([header, points.view(np.int32), halves.view(np.int32), pairs], axis=None, dtype=np.int32)


def band_scratch_bytes(encoding: Any, columns: int) -> int:
    """Return the scratch that `error_feedback.band` needs."""
    numbers = encoding.values + 2 * (encoding.values // encoding.group) + 3
    return 4 * LANES * (2 * columns + numbers + 3 * encoding.group + 2 * _MAX_HALVES)


def scratch_bytes(encoding: Any) -> int:
    """Return the scratch that `encoding.blocks` needs.

    It has a vector for each value and its weight, each group's step and offset, each number, and one byte.
    """
    groups = encoding.values // encoding.group
    return 4 * LANES * (3 * encoding.values + 4 * groups + 3)
