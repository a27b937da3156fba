"""The small device buffers that launches share: lookup tables, and the arrival counters of split-K."""

from collections.abc import Sequence

import numpy as np
import torch

from kernels_cuda.device import Device


class SharedBuffers:
    """Buffers that are uploaded when a launch first asks for them, and last until the back end is closed."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: dict[str | int, torch.Tensor] = {}

    def zeros(self, count: int) -> torch.Tensor:
        """Return int32 counters that every kernel leaves at zero again. Kernels use them one after another."""
        return self.words(count, [0] * count)

    def words(self, key: str | int, words: Sequence[int] | np.ndarray) -> torch.Tensor:
        """Return a constant table as int32. Tables with one key must be equal."""
        if key not in self._buffers:
            self._buffers[key] = self._device.allocate(4 * len(words))
            with self._device.writing(self._buffers[key]) as host:
                host.view(np.uint32)[:] = words
        return self._buffers[key].view(torch.int32)

    def close(self) -> None:
        self._buffers.clear()
