"""From the name of a device to its back end. A kernel package is imported only when its device is chosen."""

import ctypes
import logging
import math
import os
import re
from pathlib import Path

import psutil

from gpullm.backends.protocol import Backend
from gpullm.backends.reference import ReferenceBackend
from gpullm.errors import DeviceError

logger = logging.getLogger(__name__)

MAX_THREADS = 1024


def open_backend(device: str = "auto", *, threads: int | None = None) -> Backend:
    if not isinstance(device, str):
        raise TypeError(f"device must be a string, not {type(device).__name__}")
    if device == "reference":
        return ReferenceBackend()
    if cuda := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device):
        return _open_cuda(int(cuda[1] or 0))
    if device == "auto" and (simulated_gpus() or _missing_driver() is None):
        try:
            return _open_cuda(0)
        except DeviceError as error:
            logger.warning("running on the CPU: %s", error)
    elif device not in ("auto", "cpu"):
        raise ValueError(f"unknown device {device!r}; the choices are auto, cpu, cuda, cuda:N and reference")

    from gpullm.backends.cpu import CpuBackend

    return CpuBackend(threads or usable_cores())


def usable_cores() -> int:
    """The physical cores that this process may use. Two threads on one core only share its vector units."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = min(allowed, psutil.cpu_count(logical=False) or logical)
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):  # no control group, or "max"
        return cores
    return min(cores, math.ceil(quota / period))


def simulated_gpus() -> int:
    setting = os.environ.get("GPULLM_SIMULATE_CUDA") or "0"
    if not setting.isdecimal():
        raise ValueError(f"GPULLM_SIMULATE_CUDA must be a number of devices, not {setting!r}")
    return int(setting)


def _missing_driver() -> str | None:
    """Why there is no GPU to try. This takes a moment, where asking torch takes seconds."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed"
    return None


def _open_cuda(index: int) -> Backend:
    simulated = simulated_gpus()
    if not simulated and (reason := _missing_driver()):
        raise DeviceError(f"CUDA cannot be used: {reason}")
    try:
        from gpullm.backends.cuda import CudaBackend, open_device

        return CudaBackend(f"cuda:{index}", open_device(index, simulated))
    except ImportError as error:
        raise DeviceError(f"CUDA cannot be used: {error}; install gpullm with its cuda extra") from error
