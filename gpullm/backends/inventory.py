"""The inventory of devices that a model could run on."""

import platform
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from gpullm.backends.buffers import HOST
from gpullm.backends.cores import numa_nodes, usable_cores
from gpullm.backends.discovery import gpu_count, open_backend
from gpullm.errors import DeviceError
from gpullm.records import Record

_FEATURES = (
    *("avx", "avx2", "fma", "f16c", "avxvnni", "avx512f", "avx512bw", "avx512dq", "avx512vnni", "avx512bf16"),
    *("amx-int8", "neon", "dotprod", "i8mm", "sve"),
)
_RUN_ON_HARDWARE = "AVX2", "AVX-512 VNNI", "portable"


@dataclass(frozen=True, kw_only=True, repr=False)
class DeviceInfo(Record):
    """The name, memory and features of one device, or the reason why it cannot be used."""

    name: str  # as `LLM` takes it
    description: str = ""
    total_bytes: int = 0
    free_bytes: int = 0
    features: tuple[str, ...] = ()
    problem: str | None = None  # why it cannot be used


def devices() -> list[DeviceInfo]:
    """Describe the CPU, and then each GPU. If CUDA cannot be used at all, one entry named `"cuda"` says why."""
    try:
        return [cpu_info(), *map(_gpu, range(gpu_count()))]
    except DeviceError as error:
        return [cpu_info(), DeviceInfo(name="cuda", problem=str(error))]


def cpu_info() -> DeviceInfo:
    """Describe the CPU: its model, its usable cores and memory, and the instructions that kernels use."""
    from kernels_cpu.target import current_target

    model = platform.machine()
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), model)
    target, nodes = current_target(), len(numa_nodes())
    caveat = "" if target.is_x86 and target.instructions in _RUN_ON_HARDWARE else " (tested only in emulation)"
    spread = f" on {nodes} NUMA nodes" if nodes > 1 else ""
    return DeviceInfo(
        name="cpu",
        description=f"{model}, {target.instructions} kernels{caveat}, {usable_cores()} usable cores{spread}",
        total_bytes=HOST.memory.total_bytes(),
        free_bytes=HOST.memory.free_bytes(),
        features=tuple(filter(target.has, _FEATURES)),
    )


def _gpu(index: int) -> DeviceInfo:
    from gpullm.backends.cuda import CudaBackend

    try:
        backend = open_backend(f"cuda:{index}")
    except DeviceError as error:
        return DeviceInfo(name=f"cuda:{index}", problem=str(error))
    assert isinstance(backend, CudaBackend)
    with closing(backend.device) as device:
        return DeviceInfo(
            name=backend.name,
            description=device.description,
            total_bytes=device.total_bytes(),
            free_bytes=device.free_bytes(),
            features=(f"sm_{device.chip}",),
        )
