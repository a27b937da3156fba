"""The CUDA back end, which binds each node to a launch of `kernels_cuda` and replays them as one CUDA graph."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np

from gpullm.backends import lowering
from gpullm.backends.buffers import Buffer, BufferType
from gpullm.backends.cuda import attention, expert_repacking, launchers, matmul, recurrence, sampling
from gpullm.backends.cuda.loading import Compilers, Load
from gpullm.backends.cuda.self_check import check_kernels
from gpullm.backends.cuda.shared_buffers import SharedBuffers
from gpullm.backends.protocol import Call, Communicator, ExpertMoves, WrongKernelError
from gpullm.errors import DeviceError
from gpullm.graph import Tensor
from gpullm.progress import Progress, track
from gpullm.quant import CACHE_TYPES
from gpullm.storage import kernel_cache
from kernels_cuda import elementwise, layout, sparse, tuning
from kernels_cuda.device import Copy, Device, UnavailableError, Upload
from kernels_cuda.launches import Launch, LaunchError

logger = logging.getLogger(__name__)

# A captured all-reduce has one size, and sums unused capacity too. Beyond this, a launch costs less than that would.
_MAX_CAPTURED_TOKENS = 64


def count_gpus() -> int:
    """Return the number of real GPUs, or raise a `DeviceError` that says why CUDA cannot be used."""
    from kernels_cuda import gpu

    try:
        return gpu.count()
    except UnavailableError as error:
        raise DeviceError(f"CUDA cannot be used: {error}") from error


def open_device(index: int, simulated_devices: int) -> Device:
    """Open a GPU, which is a simulated one if there are any `simulated_devices`."""
    try:
        if simulated_devices:
            from kernels_cuda.simulator import SimulatedGpu

            return SimulatedGpu(index, simulated_devices, kernel_cache("simulator"))
        from kernels_cuda.gpu import Gpu

        return Gpu(index, kernel_cache("cuda"), DeviceError, _chip_to_act_as())
    except UnavailableError as error:
        raise DeviceError(f"CUDA cannot be used: {error}") from error


def _chip_to_act_as() -> int | None:
    setting = os.environ.get("GPULLM_CUDA_CHIP") or "0"
    if not setting.isdecimal():
        raise ValueError(f"GPULLM_CUDA_CHIP must be a compute capability times ten, such as 89, not {setting!r}")
    return int(setting) or None


class CudaBackend:
    """The `Backend` of one GPU, real or simulated."""

    is_cold = False

    def __init__(self, name: str, device: Device, *, deterministic: bool = False) -> None:
        self.name, self.device = name, device
        self.buffer_type = BufferType(name, device)
        self.matrix_buffer_type = BufferType(f"{name}-repacked", device, layout.pieces)
        self.captures = True  # without it, every step launches its kernels one by one
        self.communicator: Communicator | None = None  # its work is queued on this device, so it can be captured
        self.target = tuning.Target(device.chip, device.multiprocessors, deterministic)
        self._buffers = SharedBuffers(device)
        self._load: Load | None = None

    @property
    def failure(self) -> str | None:
        return self.device.failure

    def supports(self, node: Tensor) -> bool:
        if node.op == "all_reduce":
            return self.communicator is not None and node.shape[0] <= _MAX_CAPTURED_TOKENS
        if node.definition.is_matmul or node.op == "products":
            return matmul.supports(self.target, node)
        if node.op == "flash_attn_ext":
            return attention.supports(node)
        if node.op == "score_blocks":
            return (size := node.input("q").width) % 4 == 0 and size <= sparse.MAX_INDEXER_SIZE
        if node.definition.is_recurrent:
            return recurrence.supports(node)
        if node.op == "saved_states":  # only the device that ran the op has them
            return self.supports(node.input("result"))
        if node.op == "encode":
            return node.dtype in CACHE_TYPES
        if node.op == "formula":
            return elementwise.fits(node.options["steps"])
        return node.op in ("rope", "rope_and_store") or launchers.has_launcher(node.op)

    def lower(self, node: Tensor) -> Tensor:
        if node.definition.is_matmul or node.op == "products":
            return matmul.lower(self.target, node)
        if node.op == "flash_attn_ext":
            return attention.lower(self.target, node)
        if node.op == "rope_and_store":
            return attention.lower_rope_and_store(node)
        if node.op == "sample":
            return sampling.lower(self.target, node)
        return lowering.rope_by_table(node) if node.op == "rope" else node

    def fuse(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        for family in (recurrence, attention, matmul):
            outputs = family.fuse(self.target, outputs)
        return outputs

    def bind(self, calls: Sequence[Call], progress: Progress) -> Callable[[], None]:
        launches = [None if call.output.tensor.op == "all_reduce" else self._launch(call) for call in calls]
        queues: list[Callable[[], None]] = []

        def prepare() -> None:
            pairs = zip(launches, calls, strict=True)
            queues.extend(self.device.prepare(launch) if launch else self._all_reduce(call) for launch, call in pairs)

        replay = self._replaying(queues)
        if self._load:
            self._load.add(calls, launches, prepare, replay)
        else:
            distinct = {launch.kernel: launch for launch in launches if launch}
            for launch in track(list(distinct.values()), "Compiling kernels", progress):
                self.device.prepare(launch)
            prepare()
        return replay

    @contextmanager
    def loading(self, progress: Progress) -> Iterator[None]:
        """Compile what is bound within on all cores. At the end, wait for that and run the card's self-check."""
        try:
            with closing(Compilers()) as compilers, self.deferring(Load(self.device, compilers)) as load:
                load.start()
                yield
                load.finish(progress)
                self.check(load, progress)
        except LaunchError as error:
            if not self.target.tuned:
                raise
            raise WrongKernelError(f"{self.name} cannot launch a kernel: {error}", self.name) from error

    @contextmanager
    def deferring(self, load: Load) -> Iterator[Load]:
        """Add what is bound within to a load. It may run only once that is finished."""
        self._load = load
        try:
            yield load
        finally:
            self._load = None

    def check(self, load: Load, progress: Progress) -> None:
        """Run the card's self-check on a finished load. The target must be the one that it was bound with."""
        check_kernels(self.name, self.device, self._launch, load.programs, progress)

    def allocate_pinned(self, size: int) -> tuple[Buffer, np.ndarray]:
        return (buffer := self.device.allocate_pinned(size)), buffer.numpy()

    def pin(self, memory: np.ndarray) -> bool:
        return self.device.pin(memory)

    def upload_beside(self, copies: Sequence[Copy]) -> Upload:
        return self.device.upload_beside(copies)

    def end_uploads(self) -> None:
        self.device.end_uploads()

    def expert_mover(self, matrix: Tensor, host: BufferType, moves: ExpertMoves) -> Callable[[], None]:
        return self.device.prepare(expert_repacking.launch(self._buffers, matrix, host, moves))

    def use(self, tuned: tuning.Tuned) -> None:
        """Take these settings in place of the tables', for all that is planned from now on."""
        self.target = replace(self.target, tuned=tuned)

    def close(self) -> None:
        self.communicator = None
        self._buffers.close()
        try:
            self.device.close()
        except DeviceError as error:  # in work that nobody waited for
            logger.warning("%s", error)

    def _launch(self, call: Call) -> Launch:
        return launchers.launch(self.target, self._buffers, call)

    def _replaying(self, queues: Sequence[Callable[[], None]]) -> Callable[[], None]:
        """Return the function that launches these one by one the first time, and as one captured graph afterwards."""
        replay: Callable[[], None] | None = None
        has_run = False

        def run() -> None:
            nonlocal replay, has_run
            if has_run and self.captures:
                replay = replay or self.device.capture(queues)
                return replay()
            # A first launch may load code or connect to other ranks, which cannot be done during capture.
            for queue in queues:
                queue()
            has_run = True

        return run

    def _all_reduce(self, call: Call) -> Callable[[], None]:
        assert self.communicator
        size = call.output.tensor.nbytes
        return self.communicator.bind_all_reduce(call.input("x").memory[:size], call.output.memory[:size])
