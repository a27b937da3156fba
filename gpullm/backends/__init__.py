"""The device back ends (NumPy, CPU and CUDA), and the protocol that they share."""

from gpullm.backends.buffers import ALIGNMENT, HOST, Buffer, BufferType
from gpullm.backends.discovery import MAX_THREADS, Devices, automatic_gpus, is_gpu, open_backend
from gpullm.backends.inventory import DeviceInfo, devices
from gpullm.backends.protocol import Backend, Call, Communicator, Operand, WrongKernelError
from gpullm.backends.shared import MemoryBudget, SharedResources

__all__ = [
    "ALIGNMENT",
    "HOST",
    "MAX_THREADS",
    "Backend",
    "Buffer",
    "BufferType",
    "Call",
    "Communicator",
    "DeviceInfo",
    "Devices",
    "MemoryBudget",
    "Operand",
    "SharedResources",
    "WrongKernelError",
    "automatic_gpus",
    "devices",
    "is_gpu",
    "open_backend",
]
