"""The choice of each tensor's type for a file of a given size.

A type's cost is the divergence that was measured for the tensor in `PROBE_TYPE`, scaled by how the two types' errors
compare on some of its rows. Costs are taken to add up over tensors.
"""

import heapq
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpullm import quant
from gpullm.backends.cpu.encoding import HostEncoder
from gpullm.calibration.sensitivity import PROBE_TYPE, Probes
from gpullm.conversion.mixes import is_in_tower, named_types
from gpullm.conversion.quantize import Source
from gpullm.conversion.recoding import Options, SourceTensor, checked_types
from gpullm.conversion.rounding import Rounder
from gpullm.progress import Progress, track
from gpullm.quant.feedback import Importance, Moments, weighted_error
from gpullm.quant.grids import GRID_ENCODINGS

_TYPES = "Q8_0", "Q6_K", "Q5_1", "Q5_K", "Q5_0", "Q4_1", "Q4_K", "IQ4_NL", "Q4_0", "IQ4_XS", "Q3_K", "Q2_K"
_SAMPLED_ROWS = 32


class Option(NamedTuple):
    """A type that a tensor could have."""

    dtype: str
    size: int
    cost: float


class Budget:
    """The bytes that a target size leaves for the tensors whose types are open, and the types that they could have."""

    def __init__(
        self, source: Source, target: int, options: Options, *, is_calibrated: bool, spiky_head: str | None
    ) -> None:
        """Check that the target can be met. A `spiky_head` gets no type with blocks of 256."""
        self._source = source
        for mix in "Q4_0", "Q8_0":  # a source that is one of these must also allow the other
            choices = checked_types(mix, source.file.metadata, source.tensors, options, is_calibrated=is_calibrated)
        named, types = named_types(list(choices), options.tensor_types), _TYPES + tuple(GRID_ENCODINGS) * is_calibrated
        self._sizes: dict[str, dict[str, int]] = {}
        for name, tensor in source.tensors.items():
            if name in choices and choices[name].dtype == "Q8_0" and name not in named and not is_in_tower(name):
                run = 32 if name == spiky_head else tensor.shape[-1]
                own = (*types, "MXFP4") if tensor.dtype == "MXFP4" else types  # as gpt-oss's experts were trained
                self._sizes[name] = {x: source.tensor_bytes(name, x) for x in own if not run % quant.block_values(x)}
        fixed = {name: choices[name].dtype if name in choices else x.dtype for name, x in source.tensors.items()}
        taken = source.header_bytes() + sum(source.tensor_bytes(x, fixed[x]) for x in fixed.keys() - self._sizes.keys())
        self._room, smallest = target - taken, taken + sum(min(sizes.values()) for sizes in self._sizes.values())
        if target < smallest:
            hint = "" if is_calibrated else " without calibration"
            raise ValueError(
                f"the target size is too small: this model takes at least {math.ceil(smallest / 2**20)} MiB{hint}"
            )

    def spend(
        self, probes: Probes, encoder: HostEncoder, importance: Importance | None, progress: Progress
    ) -> dict[str, str]:
        """Measure the tensors, and return their types."""
        tensors, measured, relative = self._source.tensors, {}, {}
        for name in track(list(self._sizes), "Measuring each tensor", progress):
            relative[name] = _relative_errors(name, tensors[name], list(self._sizes[name]), encoder, importance)
            if (divergence := probes.divergence(name, tensors[name].shape)) is not None:
                measured[name] = divergence
        # One that is never run, or is in the probes' type already, counts as much for its size as the usual one.
        usual = statistics.median([x / self._sizes[name][PROBE_TYPE] for name, x in measured.items()] or [1])
        options = {
            name: [
                Option(x, size, measured.get(name, usual * sizes[PROBE_TYPE]) * relative[name][x])
                for x, size in sizes.items()
            ]
            for name, sizes in self._sizes.items()
        }
        return {name: option.dtype for name, option in allocate(options, self._room).items()}


def allocate(options: Mapping[str, Sequence[Option]], room: int) -> dict[str, Option]:
    """Start with the smallest options, and keep taking the upgrade that fits and saves the most cost for each byte."""
    chosen = {name: min(own, key=lambda option: (option.size, option.cost)) for name, own in options.items()}
    room -= sum(option.size for option in chosen.values())
    upgrades: list[tuple[float, str, Option, Option]] = []

    def offer(name: str) -> None:
        old = chosen[name]
        for new in options[name]:
            if new.size > old.size and new.cost < old.cost:
                heapq.heappush(upgrades, ((new.cost - old.cost) / (new.size - old.size), name, old, new))

    for name in options:
        offer(name)
    while upgrades:
        _, name, old, new = heapq.heappop(upgrades)
        if old == chosen[name] and new.size - old.size <= room:
            chosen[name], room = new, room - (new.size - old.size)
            offer(name)
    return chosen


def _relative_errors(
    name: str, tensor: SourceTensor, types: Sequence[str], encoder: HostEncoder, importance: Importance | None
) -> dict[str, float]:
    """Return each type's error over that of `PROBE_TYPE`, on evenly spaced rows and weighted by their inputs."""
    rows = np.unique(np.linspace(0, math.prod(tensor.shape[:-1]) - 1, _SAMPLED_ROWS, dtype=int)).tolist()
    values = encoder.decode(np.concatenate([tensor.read_rows(row, row + 1) for row in rows]), tensor.dtype)
    squares = np.ones(tensor.shape[-1])
    if importance and (matrices := importance(name)):
        squares = np.sum([np.concatenate([band.squares for band in bands]) for bands in matrices], axis=0)
    errors = dict.fromkeys(types, 0.0)
    for dtype in errors.keys() - {tensor.dtype}:  # which is copied
        rounder = Rounder(encoder, name, values.shape, dtype, (lambda _: [[Moments(squares)]]) if importance else None)
        errors[dtype] = weighted_error(quant.decode(rounder.encode(values, 0), dtype) - values, squares)
    return {dtype: error / (errors[PROBE_TYPE] or 1) for dtype, error in errors.items()}
