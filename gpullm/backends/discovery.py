"""Device discovery, from a device's name to its back end.

A kernel package is imported only when its device is chosen.
"""

import ctypes
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from gpullm.backends.buffers import HOST
from gpullm.backends.cores import nodes_to_use, usable_cores
from gpullm.backends.protocol import Backend
from gpullm.backends.reference import ReferenceBackend
from gpullm.backends.shared import SharedResources, shared_parts
from gpullm.errors import DeviceError

if TYPE_CHECKING:
    from kernels_cpu.team import Team

logger = logging.getLogger(__name__)

MAX_THREADS = 1024


class Devices:
    """The back ends that a `device` argument names, of which the first is the main one, and the CPU beside them.

    A rank has an `own_gpu`, which is the only one that "auto" may take. With `resources`, the CPU's threads are shared
    with other models, and `budget` is the account of their memory.
    """

    def __init__(
        self,
        device: str | Sequence[str],
        *,
        threads: int | None = None,
        prefill_threads: int | None = None,
        numa: str = "distribute",
        deterministic: bool = False,
        own_gpu: int | None = None,
        resources: SharedResources | None = None,
    ) -> None:
        self.budget, teams = shared_parts(resources)
        names = device_names(device)
        if not names or (len(names) > 1 and {"auto", "reference"} & set(names)):
            raise ValueError(f"a list for device names the CPU and GPUs, such as ['cuda:0', 'cuda:1'], not {names}")
        opened = partial(
            open_backend,
            threads=threads,
            prefill_threads=prefill_threads,
            numa=numa,
            deterministic=deterministic,
            teams=teams,
        )
        self.is_automatic = list(names) == ["auto"]
        self.chosen = [] if self.is_automatic else list(map(opened, names))
        if len({backend.name for backend in self.chosen}) < len(self.chosen):
            raise ValueError(f"device names the same one twice: {names}")
        hosts = (backend for backend in self.chosen if not is_gpu(backend))
        self.cpu = next(hosts, None) or opened("cpu")
        self._spare_gpus = _usable_gpus(own_gpu, deterministic) if self.is_automatic else iter(())
        if self.is_automatic and not self.add_gpu():
            self.chosen.append(self.cpu)

    def add_gpu(self) -> bool:
        """Open one more GPU for "auto", and return whether there was one. Each costs memory just by being opened."""
        if gpu := next(self._spare_gpus, None):
            self.chosen.append(gpu)
        return gpu is not None

    def named(self, name: str) -> Backend:
        """Return `cpu`, or a GPU such as `cuda:1`, which must be among the chosen unless "auto" can open it."""
        while not (found := [self.cpu] if name == "cpu" else [x for x in self.chosen if x.name == name]):
            if not self.add_gpu():
                names = ", ".join(backend.name for backend in self.chosen)
                raise ValueError(f"a tensor is to go to {name}, which is not one of the devices ({names})")
        return found[0]

    def leave_out(self, name: str) -> None:
        """Close a GPU that "auto" chose, and remove it. If none is left, the next GPU or the CPU replaces it."""
        (gpu,) = (backend for backend in self.chosen if backend.name == name)
        self.chosen.remove(gpu)
        gpu.close()
        if not self.chosen and not self.add_gpu():
            self.chosen.append(self.cpu)

    @property
    def failure(self) -> str | None:
        """The fatal error of one of the chosen devices, if there has been one."""
        return next(filter(None, (backend.failure for backend in self.chosen)), None)

    def close(self) -> None:
        for backend in {*self.chosen, self.cpu}:
            backend.close()


def device_names(device: str | Sequence[str]) -> Sequence[str]:
    """Return a `device` argument as a list of names, or raise a `TypeError`."""
    names = [device] if isinstance(device, str) else device
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"device must be a string or a list of them, not {device!r}")
    return names


def is_gpu(backend: Backend) -> bool:
    """Return whether a back end has memory of its own, apart from the host's."""
    return backend.buffer_type is not HOST


def open_backend(
    device: str,
    *,
    threads: int | None = None,
    prefill_threads: int | None = None,
    numa: str = "distribute",
    deterministic: bool = False,
    teams: "list[Team] | None" = None,
) -> Backend:
    """Open the back end named `cpu`, `cuda`, `cuda:N` or `reference`.

    The CPU's threads default to its cores. `deterministic` makes a GPU's kernels batch-invariant, as the CPU's are.
    """
    if device == "reference":
        return ReferenceBackend()
    if cuda := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device):
        return _open_cuda(int(cuda[1] or 0), deterministic)
    if device != "cpu":
        raise ValueError(f"unknown device {device!r}; the choices are auto, cpu, cuda, cuda:N and reference")

    from gpullm.backends.cpu import CpuBackend

    nodes = nodes_to_use(numa, max(threads or usable_cores(), prefill_threads or 1))
    threads = threads or usable_cores(among=frozenset().union(*nodes))
    return CpuBackend(threads, prefill_threads or threads, teams, nodes)


def gpu_count() -> int:
    """Return the number of GPUs. If there is none, raise a `DeviceError` that says why."""
    with _needing_cuda():
        from gpullm.backends.cuda import count_gpus

        return simulated_gpus() or count_gpus()


def simulated_gpus() -> int:
    """Return the number of GPUs that `GPULLM_SIMULATE_CUDA` asks to simulate, or 0."""
    setting = os.environ.get("GPULLM_SIMULATE_CUDA") or "0"
    if not setting.isdecimal():
        raise ValueError(f"GPULLM_SIMULATE_CUDA must be a number of devices, not {setting!r}")
    return int(setting)


def _missing_driver() -> str | None:
    """Return why there is no GPU to try. This takes a moment, where asking torch takes seconds."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed"
    return None


def automatic_gpus() -> int:
    """Return the number of GPUs that "auto" may try. It warns if there is a driver, and yet none."""
    try:
        return gpu_count() if simulated_gpus() or _missing_driver() is None else 0
    except DeviceError as error:
        logger.warning("running on the CPU: %s", error)
        return 0


def _usable_gpus(only: int | None, deterministic: bool) -> Iterator[Backend]:
    """Open and yield each GPU that works, and warn of the others."""
    count = automatic_gpus()
    for index in [only] if count and only is not None else range(count):
        try:
            yield _open_cuda(index, deterministic)
        except DeviceError as error:
            logger.warning("leaving out cuda:%d: %s", index, error)


def _open_cuda(index: int, deterministic: bool) -> Backend:
    with _needing_cuda():
        from gpullm.backends.cuda import CudaBackend, open_device

        return CudaBackend(f"cuda:{index}", open_device(index, simulated_gpus()), deterministic=deterministic)


@contextmanager
def _needing_cuda() -> Iterator[None]:
    if not simulated_gpus() and (reason := _missing_driver()):
        raise DeviceError(f"CUDA cannot be used: {reason}")
    try:
        yield
    except ImportError as error:
        raise DeviceError(f"CUDA cannot be used: {error}; install gpullm with its cuda extra") from error
