"""What a caller asks of a model's size and placement, checked before anything is downloaded or read."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpullm.arguments import real_number, whole_number
from gpullm.backends import Devices, is_gpu
from gpullm.quant import CACHE_TYPES


class Wishes(NamedTuple):
    """None leaves the choice to the plan."""

    context_length: int | None = None
    max_sequences: int | None = None
    cache_tokens: int | None = None
    cache_type: str = "F16"
    gpu_layers: int | None = None
    tensor_split: tuple[float, ...] | None = None
    cpu_experts: int | None = None  # of so many of the first layers

    def for_draft(self) -> "Wishes":
        """Counts of layers are about the main model, but a GPU that was to get none gets none of this one either."""
        return self._replace(gpu_layers=0 if self.gpu_layers == 0 else None, tensor_split=None, cpu_experts=None)


def checked_wishes(
    devices: Devices,
    *,
    context_length: int | None,
    max_sequences: int | None,
    cache_tokens: int | None,
    kv_cache_type: str,
    gpu_layers: int | None,
    tensor_split: Sequence[float] | None,
    cpu_experts: bool | int | None,
    split_mode: str | None = None,
    ranks: int = 1,
) -> Wishes:
    if not isinstance(kv_cache_type, str) or kv_cache_type.upper() not in CACHE_TYPES:
        raise ValueError(f"kv_cache_type must be one of {', '.join(CACHE_TYPES).lower()}, not {kv_cache_type!r}")
    if isinstance(cpu_experts, bool | np.bool_):
        cpu_experts = sys.maxsize if cpu_experts else 0
    gpu_layers = whole_number("gpu_layers", gpu_layers, -1)
    wishes = Wishes(
        whole_number("context_length", context_length, 1),
        whole_number("max_sequences", max_sequences, 1),
        whole_number("cache_tokens", cache_tokens, 1, 2**31 - 1),
        kv_cache_type.upper(),
        sys.maxsize if gpu_layers == -1 else gpu_layers,
        None if tensor_split is None else _shares(tensor_split),
        whole_number("cpu_experts", cpu_experts, 0),
    )
    if split_mode:
        _check_for_ranks(wishes, split_mode, ranks)
    elif wishes.tensor_split:
        _find_devices(len(wishes.tensor_split), devices)
    if wishes.context_length and wishes.cache_tokens and wishes.cache_tokens < wishes.context_length:
        raise ValueError(f"cache_tokens must be at least context_length ({context_length}), not {cache_tokens}")
    if gpu_layers and not devices.is_automatic and not any(map(is_gpu, devices.chosen)):
        raise ValueError(f"gpu_layers is {gpu_layers}, but the device is {devices.chosen[0].name}")
    if gpu_layers is not None and wishes.tensor_split and not all(map(is_gpu, devices.chosen)):
        raise ValueError("gpu_layers and a share of tensor_split both say how many layers the CPU gets; give one")
    return wishes


def _shares(tensor_split: Sequence[float]) -> tuple[float, ...]:
    if not isinstance(tensor_split, list | tuple | np.ndarray) or any(share is None for share in tensor_split):
        raise TypeError(f"tensor_split must be a list of numbers, not {tensor_split!r}")
    shares = tuple(real_number("a share of tensor_split", share, 0, 1e18) or 0.0 for share in tensor_split)
    if not any(shares):
        raise ValueError(f"tensor_split must have a share above zero, not {list(shares)}")
    return shares


def _find_devices(count: int, devices: Devices) -> None:
    while len(devices.chosen) < count and devices.add_gpu():
        pass
    if count != len(devices.chosen):
        names = ", ".join(backend.name for backend in devices.chosen)
        raise ValueError(f"tensor_split must have one share for each device ({names}), not {count}")


def _check_for_ranks(wishes: Wishes, split_mode: str, ranks: int) -> None:
    if wishes.gpu_layers not in (None, sys.maxsize) or wishes.cpu_experts:
        raise ValueError(
            "with split_mode, a rank keeps all its share on one device; leave out gpu_layers and cpu_experts"
        )
    if (shares := wishes.tensor_split) and len(shares) != ranks:
        raise ValueError(f"tensor_split must have one share for each of the {ranks} ranks, not {len(shares)}")
    if shares and split_mode == "row" and not all(shares):
        raise ValueError(f'with split_mode="row", every share of tensor_split must be above zero, not {list(shares)}')
