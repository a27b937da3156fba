"""The vision runner, which owns a projector's weights on one device, and runs its encoder over tiles."""

import logging
from collections.abc import Generator
from contextlib import nullcontext
from typing import TYPE_CHECKING

import numpy as np

from gpullm.backends import Backend, Devices, is_gpu
from gpullm.backends.discovery import simulated_gpus
from gpullm.engine.tasks import require_finite
from gpullm.errors import DeviceError
from gpullm.graph import ordered
from gpullm.progress import Progress
from gpullm.runtime import Placement, Program, working_bytes
from gpullm.runtime.persistent_buffers import persistent_leaves_of
from gpullm.vision import PatchBatch, Projector

if TYPE_CHECKING:
    from PIL.Image import Image

logger = logging.getLogger(__name__)

_SMALLEST_BUCKET = 64
_KERNELS_IN_A_SLICE = 6  # on the CPU, where a tile takes seconds, and other requests' steps come in between
_GPU_HEADROOM = 128 << 20  # for its kernels and captured graphs
_INPUT_STEPS = 4  # the text model's Programs with a buffer for embeddings are about as large as so many full steps


def vision_bytes(projector: Projector, backend: Backend, batch_tokens: int) -> int:
    """Return the memory that images take on a device: weights, activations, and the inputs of both models."""
    _, outputs = projector.graph(_buckets(projector)[-1])
    nodes = ordered(outputs)
    weights = sum(buffer_type.size(leaf) for leaf, buffer_type in persistent_leaves_of(nodes, backend))
    activations = working_bytes(outputs[0], backend)[1] + sum(x.nbytes for x in outputs[1:])
    # The buckets double, so all of them together have twice the inputs of the largest.
    inputs = 2 * sum(node.nbytes for node in nodes if node.op == "input")
    return weights + activations + inputs + _INPUT_STEPS * batch_tokens * 4 * sum(x.width for x in outputs)


def device_with_room(projector: Projector, main: Backend, devices: Devices, batch_tokens: int) -> Backend:
    """Return the device for a projector that the memory plan did not expect: the main one, or else the CPU."""

    def shortage(backend: Backend) -> str | None:
        free = devices.budget.free_bytes(backend) if devices.budget else backend.buffer_type.memory.free_bytes()
        needed = vision_bytes(projector, backend, batch_tokens) + is_gpu(backend) * min(_GPU_HEADROOM, free // 8)
        sizes = f"{free / 2**20:,.1f} MiB free, and the vision encoder needs {needed / 2**20:,.1f} MiB"
        return f"{backend.name} has {sizes}" if needed > free else None

    if not (lack := shortage(main)):
        return main
    if last_lack := shortage(devices.cpu):
        raise DeviceError(f"{last_lack}; mmproj=True sets its memory aside when the model is loaded")
    logger.warning("%s, so it runs on the CPU; mmproj=True sets its memory aside when the model is loaded", lack)
    return devices.cpu


class VisionRunner:
    """Runs a vision encoder. It has an arena of its own, so the text model may run in its pauses. Not thread-safe."""

    def __init__(
        self, projector: Projector, backend: Backend, cpu: Backend, progress: Progress, *, locks: bool
    ) -> None:
        """Upload the weights, and plan a Program for each size of tile."""
        self.projector = projector
        self._placement = Placement(backend, cpu=cpu, locks_weights=locks)
        self._programs: dict[int, tuple[PatchBatch, Program]] = {}
        slices = None if is_gpu(backend) else _KERNELS_IN_A_SLICE
        try:
            with self._placement.loading(progress) if is_gpu(backend) and not simulated_gpus() else nullcontext():
                for tokens in reversed(_buckets(projector)):  # the largest sizes the arena
                    batch, outputs = projector.graph(tokens)
                    self._programs[tokens] = batch, Program(outputs, self._placement, progress, slice_kernels=slices)
        except BaseException:
            self.close()
            raise

    def encode(self, tile: "Image") -> Generator[None, None, np.ndarray]:
        """Return a tile's embeddings, `[tokens, 1 + deepstack layers, hidden size]`. It yields between slices."""
        pixels, grid = self.projector.patches(tile)
        tokens = grid.size // self.projector.merge**2
        batch, program = self._programs[min(bucket for bucket in self._programs if bucket >= tokens)]
        outputs = yield from program.run_in_slices(batch.inputs(pixels, grid))
        return require_finite(np.stack(outputs, axis=1))

    def close(self) -> None:
        self._programs.clear()
        self._placement.persistent_buffers.close()


def _buckets(projector: Projector) -> list[int]:
    """Return the token capacities that graphs are planned for. They double, since cuBLAS computes a whole bucket."""
    sizes = projector.tile_tokens
    doubling = (_SMALLEST_BUCKET << power for power in range(sizes[-1].bit_length()))
    return [*(size for size in doubling if size in sizes[:-1]), sizes[-1]]
