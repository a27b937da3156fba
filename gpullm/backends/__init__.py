"""Devices: the protocol that they share, and the NumPy, CPU and CUDA back ends."""

from gpullm.backends.buffers import ALIGNMENT, HOST, Buffer, BufferType
from gpullm.backends.discovery import MAX_THREADS, Devices, is_gpu, open_backend
from gpullm.backends.inventory import DeviceInfo, devices
from gpullm.backends.protocol import Backend, Call, Operand, Wire, WrongKernelError

__all__ = [
    "ALIGNMENT",
    "HOST",
    "MAX_THREADS",
    "Backend",
    "Buffer",
    "BufferType",
    "Call",
    "DeviceInfo",
    "Devices",
    "Operand",
    "Wire",
    "WrongKernelError",
    "devices",
    "is_gpu",
    "open_backend",
]
