"""Devices: the protocol that they share, and the NumPy, CPU and CUDA back ends."""

from gpullm.backends.buffers import ALIGNMENT, Buffer, BufferType
from gpullm.backends.discovery import MAX_THREADS, open_backend
from gpullm.backends.protocol import Backend, Call, Operand

__all__ = ["ALIGNMENT", "MAX_THREADS", "Backend", "Buffer", "BufferType", "Call", "Operand", "open_backend"]
