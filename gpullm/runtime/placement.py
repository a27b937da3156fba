"""Where weights and caches live. They outlast Programs, and all the Programs of a model share them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from gpullm.backends import ALIGNMENT, Backend, Buffer, BufferType
from gpullm.backends.lowering import MATRIX_PRODUCTS
from gpullm.errors import DeviceError, UnsupportedError
from gpullm.graph import Tensor, ordered
from gpullm.progress import Progress, track
from gpullm.runtime.allocator import pack

_LOADING_THREADS = 4  # enough to keep up with a fast disk, with few tensors in flight


class Placement:
    def __init__(self, backend: Backend, on_stored: Callable[[Tensor], None] = lambda leaf: None) -> None:
        """`on_stored` hears of each constant whose own data is no longer needed."""
        self.backend, self._on_stored = backend, on_stored
        self._buffers: dict[tuple[Tensor, BufferType], Buffer] = {}

    def find(self, node: Tensor, position: int) -> tuple[Buffer | None, BufferType]:
        """Where a node finds one of its inputs. Only a constant or a state has its buffer here."""
        resident = self._resident(node, position)
        return self._buffers.get(resident), resident[1]

    def check(self, outputs: Sequence[Tensor]) -> None:
        """Refuse a graph with a node that has nowhere to run."""
        for node in ordered(outputs):
            if node.inputs and node.op != "reshape" and not self.backend.supports(node):
                operands = ", ".join(map(repr, node.inputs))
                raise UnsupportedError(f"{self.backend.name} cannot run {node.op} on {operands}")

    def constant_bytes(self, outputs: Sequence[Tensor]) -> int:
        """What `place` would allocate for a graph's constants."""
        return sum(buffer_type.size(leaf) for leaf, buffer_type in self._missing(outputs) if leaf.op == "constant")

    def place(self, outputs: Sequence[Tensor], progress: Progress) -> None:
        """Give memory to each constant and state of a graph that has none yet, and upload the constants."""
        missing = self._missing(outputs)
        buffers: dict[tuple[Tensor, BufferType], Buffer] = {}
        for buffer_type in dict.fromkeys(buffer_type for _, buffer_type in missing):
            residents = [resident for resident in missing if resident[1] is buffer_type]
            sizes = [buffer_type.size(leaf) for leaf, _ in residents]
            buffers.update(zip(residents, allocate_together(buffer_type, sizes), strict=True))

        def store(leaf: Tensor, buffer_type: BufferType) -> None:
            buffer_type.store(leaf, buffers[leaf, buffer_type])
            self._on_stored(leaf)

        pool = ThreadPoolExecutor(_LOADING_THREADS)
        try:
            uploads = [pool.submit(store, *resident) for resident in missing if resident[0].op == "constant"]
            for upload in track(uploads, "Loading weights", progress):
                upload.result()
        finally:
            pool.shutdown(cancel_futures=True)
        self._buffers.update(buffers)

    def close(self) -> None:
        self._buffers.clear()

    def _missing(self, outputs: Sequence[Tensor]) -> list[tuple[Tensor, BufferType]]:
        used = (self._resident(node, position) for node in ordered(outputs) for position in range(len(node.inputs)))
        return [key for key in dict.fromkeys(used) if key[0].op in ("constant", "state") and key not in self._buffers]

    def _resident(self, node: Tensor, position: int) -> tuple[Tensor, BufferType]:
        source = node.inputs[position]
        is_matrix = position == 0 and source.op == "constant" and node.op in (*MATRIX_PRODUCTS, "get_rows")
        return source.owner, self.backend.matrix_buffer_type if is_matrix else self.backend.buffer_type


def allocate_together(buffer_type: BufferType, sizes: Sequence[int]) -> list[Buffer]:
    """The parts of one allocation. One is quicker than many, and lets the host use huge pages."""
    offsets, total = pack(sizes, ALIGNMENT)
    try:
        whole = buffer_type.memory.allocate(total)
    except MemoryError:
        free = buffer_type.memory.free_bytes()
        raise DeviceError(f"{buffer_type.name} has {free >> 20} MiB free, and {total >> 20} MiB are needed") from None
    return [whole[offset : offset + size] for offset, size in zip(offsets, sizes, strict=True)]
