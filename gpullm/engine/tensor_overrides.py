"""Placement by tensor name, as llama.cpp's `--override-tensor`."""

import logging
import re
from collections import defaultdict

from gpullm.backends import Backend, Devices
from gpullm.config import EngineConfig
from gpullm.engine.footprint import Footprint
from gpullm.errors import UnsupportedError
from gpullm.graph import Tensor

logger = logging.getLogger(__name__)


class TensorOverrides:
    """The device of each matrix that a pattern names. Norms and biases go with the ops that use them.

    A layer whose experts all go to the CPU is one of the `cpu_experts` instead, so that a GPU can cache them. A table
    that is read on demand is always the CPU's.
    """

    def __init__(self, config: EngineConfig, footprint: Footprint, devices: Devices) -> None:
        self.homes: dict[Tensor, Backend] = {}
        self._without_effect: list[str] = []
        for pattern, name in config.tensor_overrides:
            home, search = devices.named(name), re.compile(pattern).search
            matches = [leaf for leaf in footprint.matrices if leaf not in self.homes and search(leaf.name)]
            self.homes |= dict.fromkeys(matches, home)
            self._without_effect += [pattern] * (not matches)
        for leaf in footprint.on_demand:
            if self.homes.setdefault(leaf, devices.cpu) is not devices.cpu:
                raise UnsupportedError(
                    f"override_tensor cannot move {leaf.name}, which is read on demand from the mapped file; give it "
                    "to the CPU with an earlier pattern"
                )
        stacks: defaultdict[int, list[Tensor]] = defaultdict(list)
        for leaf, matrix in footprint.matrices.items():
            if matrix.kind == "experts" and leaf.layer is not None:
                stacks[leaf.layer].append(leaf)
        homes = {layer: {self.homes.get(leaf) for leaf in leaves} for layer, leaves in stacks.items()}
        self.cpu_experts = frozenset(layer for layer in stacks if homes[layer] == {devices.cpu})
        self.fixed_experts = {layer for layer in stacks if homes[layer] != {None}} - self.cpu_experts  # never cached
        for leaf in (leaf for layer in self.cpu_experts for leaf in stacks[layer]):
            del self.homes[leaf]

    def explain(self) -> None:
        """Warn of each pattern that places nothing."""
        for pattern in self._without_effect:
            logger.warning("override_tensor: %s matches no matrix, or only those of earlier patterns", pattern)
