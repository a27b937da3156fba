"""The options with which a model is loaded. They are checked before anything is downloaded or read."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpullm.arguments import checked_float, checked_int, flag, from_dlpack
from gpullm.backends import MAX_THREADS, Devices, is_gpu
from gpullm.backends.cores import NUMA_MODES
from gpullm.kv_cache import CacheTypes
from gpullm.quant import CACHE_TYPES

MAX_BATCH_TOKENS = 8192
MAX_IMAGE_TOKENS = 16384

_ALL_LAYERS = sys.maxsize
_RANGES = {
    "context_length": (1, np.inf),
    "max_sequences": (1, np.inf),
    "cache_tokens": (1, 2**31 - 1),
    "cache_ram": (-1, 2**40),
    "prompt_cache_size": (1, 2**40),
    "batch_tokens": (1, MAX_BATCH_TOKENS),
    "image_max_tokens": (1, MAX_IMAGE_TOKENS),
    "gpu_layers": (-1, np.inf),
    "cpu_experts": (0, np.inf),
    "threads": (1, MAX_THREADS),
    "prefill_threads": (1, MAX_THREADS),
}


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """How a model is placed, sized and run. `LLM` documents the fields. None leaves the choice to the memory plan."""

    device: str | Sequence[str] = "auto"
    gpu_layers: int | None = None
    tensor_split: Sequence[float] | None = None
    cpu_experts: bool | int | None = None
    expert_cache: float | None = None
    override_tensor: str | Mapping[str, str] | None = None
    split_mode: str | None = None
    context_length: int | None = None
    max_sequences: int | None = None
    cache_tokens: int | None = None
    batch_tokens: int | None = None
    kv_cache_type: str = "f16"
    key_cache_type: str | None = None
    value_cache_type: str | None = None
    cache_ram: int | None = None
    prompt_cache: str | os.PathLike[str] | None = None
    prompt_cache_size: int | None = None
    deterministic: bool = False
    threads: int | None = None
    prefill_threads: int | None = None
    numa: str = "distribute"
    draft: str | os.PathLike[str] | None = "auto"
    mmproj: str | os.PathLike[str] | bool | None = None
    image_max_tokens: int | None = None
    mmap: bool = True
    mlock: bool = False
    repack: bool | None = None
    reserved_bytes: int = 0  # that the plan leaves free on each GPU, for calibration's own graphs; `LLM` has none

    def __post_init__(self) -> None:
        """Check the fields, and turn each into a plain Python value."""
        values = vars(self)
        if isinstance(self.cpu_experts, bool | np.bool_):
            values["cpu_experts"] = _ALL_LAYERS if self.cpu_experts else 0
        values |= {name: checked_int(name, values[name], *limits) for name, limits in _RANGES.items()}
        values |= {name: flag(name, values[name]) for name in ("deterministic", "mmap", "mlock")}
        if self.repack is not None:
            values["repack"] = flag("repack", self.repack)
        if self.repack is False and not self.mmap:
            raise ValueError("repack=False runs the weights from the mapped file, so it needs mmap")
        values["expert_cache"] = checked_float("expert_cache", self.expert_cache, 0, 2**40)
        if self.expert_cache and self.deterministic:
            raise ValueError(
                "with an expert cache, rounding depends on what it holds; deterministic=True leaves it out"
            )
        values["override_tensor"] = _overrides(self.override_tensor) or None
        if self.tensor_split is not None:
            values["tensor_split"] = _shares(self.tensor_split)
        if not isinstance(self.numa, str) or self.numa not in NUMA_MODES:
            raise ValueError(f"numa must be one of {', '.join(NUMA_MODES)}, not {self.numa!r}")
        for name in ("kv_cache_type", "key_cache_type", "value_cache_type"):
            dtype = self.kv_cache_type if values[name] is None else values[name]
            if not isinstance(dtype, str) or dtype.upper() not in CACHE_TYPES:
                raise ValueError(f"{name} must be one of {', '.join(CACHE_TYPES).lower()}, not {dtype!r}")
        if self.split_mode not in (None, "layer", "row"):
            raise ValueError(f'split_mode must be "layer" or "row", not {self.split_mode!r}')
        if not isinstance(self.draft, str | os.PathLike | None):
            raise TypeError(
                f'draft must be "auto", "mtp", "lookup", None or a model\'s name, not {type(self.draft).__name__}'
            )
        if not isinstance(self.mmproj, str | os.PathLike | bool | None):
            raise TypeError(f"mmproj must be a file's name, True or False, not {type(self.mmproj).__name__}")
        if self.mmproj == "":
            raise ValueError("mmproj must be a file's name, not an empty string")
        if self.mmproj is False and self.image_max_tokens:
            raise ValueError("image_max_tokens needs the vision projector, which mmproj=False leaves out")
        if self.context_length and self.cache_tokens and self.cache_tokens < self.context_length:
            raise ValueError(
                f"cache_tokens must be at least context_length ({self.context_length}), not {self.cache_tokens}"
            )
        self._check_offloading()

    @property
    def cache_types(self) -> CacheTypes:
        """The types of the KV cache's keys and values."""
        return CacheTypes(
            *((own or self.kv_cache_type).upper() for own in (self.key_cache_type, self.value_cache_type))
        )

    @property
    def tensor_overrides(self) -> list[tuple[str, str]]:
        """Each pattern of tensor names with its device, as `cpu` or `cuda:N`, in the order in which they are tried."""
        return list(_overrides(self.override_tensor).items())

    @property
    def drafter(self) -> str | os.PathLike[str] | None:
        """The `draft`, unless that is the model's own head."""
        return None if self.draft in ("auto", "mtp") else self.draft

    @property
    def max_gpu_layers(self) -> int:
        """The most layers that may go to GPUs."""
        return _ALL_LAYERS if self.gpu_layers in (None, -1) else int(self.gpu_layers or 0)

    def for_draft_model(self) -> "EngineConfig":
        """Return the draft model's config. Counts of layers are the main model's, unless they leave the GPU unused."""
        gpu_layers, expert_cache = (0 if x == 0 else None for x in (self.gpu_layers, self.expert_cache))
        return replace(
            self,
            gpu_layers=gpu_layers,
            tensor_split=None,
            cpu_experts=None,
            expert_cache=expert_cache,
            override_tensor=None,
        )

    def check_devices(self, devices: Devices, ranks: int = 1) -> None:
        """Raise if the placement does not suit the devices. With "auto", this opens a GPU for each share."""
        if self.split_mode:
            self._check_ranks(ranks)
        elif self.tensor_split:
            _find_devices(len(self.tensor_split), devices)
        for _, name in self.tensor_overrides:
            devices.named(name)
        if self.gpu_layers and not devices.is_automatic and not any(map(is_gpu, devices.chosen)):
            raise ValueError(f"gpu_layers is {self.gpu_layers}, but the device is {devices.chosen[0].name}")
        if self.gpu_layers is not None and self.tensor_split and not all(map(is_gpu, devices.chosen)):
            raise ValueError("gpu_layers and a share of tensor_split both say how many layers the CPU gets; give one")

    def _check_offloading(self) -> None:
        if not isinstance(self.prompt_cache, str | os.PathLike | None):
            raise TypeError(f"prompt_cache must be a folder's name, not {type(self.prompt_cache).__name__}")
        if self.prompt_cache == "":
            raise ValueError("prompt_cache must be a folder's name, not an empty string")
        if self.prompt_cache_size and not self.prompt_cache:
            raise ValueError("prompt_cache_size needs a prompt_cache")
        if self.split_mode and (self.prompt_cache or self.cache_ram):
            raise ValueError("with split_mode, prefixes stay in the KV cache; leave out prompt_cache and cache_ram")

    def _check_ranks(self, ranks: int) -> None:
        if self.override_tensor:
            raise ValueError("with split_mode, a rank keeps all its share on one device; leave out override_tensor")
        if self.gpu_layers not in (None, -1) or self.cpu_experts or self.expert_cache:
            raise ValueError(
                "with split_mode, a rank keeps all its share on one device; "
                "leave out gpu_layers and cpu_experts, and with them expert_cache"
            )
        if (shares := self.tensor_split) and len(shares) != ranks:
            raise ValueError(f"tensor_split must have one share for each of the {ranks} ranks, not {len(shares)}")
        if self.deterministic and self.split_mode == "row" and ranks > 2:
            raise ValueError(
                f"an all-reduce over {ranks} ranks adds in an order that depends on the step's size, so it cannot be "
                'deterministic; use two ranks, or split_mode="layer"'
            )
        if shares and self.split_mode == "row" and not all(shares):
            raise ValueError(
                f'with split_mode="row", every share of tensor_split must be above zero, not {list(shares)}'
            )


def _shares(tensor_split: Sequence[float]) -> tuple[float, ...]:
    tensor_split = from_dlpack(tensor_split)
    if not isinstance(tensor_split, list | tuple | np.ndarray) or any(share is None for share in tensor_split):
        raise TypeError(f"tensor_split must be a list of numbers, not {tensor_split!r}")
    shares = tuple(checked_float("a share of tensor_split", share, 0, 1e18) or 0.0 for share in tensor_split)
    if not any(shares):
        raise ValueError(f"tensor_split must have a share above zero, not {list(shares)}")
    return shares


def _overrides(given: str | Mapping[str, str] | None) -> dict[str, str]:
    """Return the device for each pattern, from a dict or from llama.cpp's `PATTERN=DEVICE,...`."""
    if not isinstance(given, str | Mapping | None):
        raise TypeError(f"override_tensor must be a string or a dict, not {type(given).__name__}")
    rules = (
        [rule.rpartition("=")[::2] for rule in given.split(",")] if isinstance(given, str) else (given or {}).items()
    )
    devices: dict[str, str] = {}
    for pattern, name in rules:
        device = re.fullmatch(r"cpu|cuda(?::?(\d{1,4}))?", str(name).strip().lower())
        if not (isinstance(pattern, str) and pattern and device):
            raise ValueError(f"override_tensor takes PATTERN=DEVICE, such as exps=CPU or ffn_up=CUDA0, not {given!r}")
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"override_tensor: {pattern} is not a regular expression: {error}") from None
        devices.setdefault(pattern, "cpu" if device[0] == "cpu" else f"cuda:{int(device[1] or 0)}")
    return devices


def _find_devices(count: int, devices: Devices) -> None:
    while len(devices.chosen) < count and devices.add_gpu():
        pass
    if count != len(devices.chosen):
        names = ", ".join(backend.name for backend in devices.chosen)
        raise ValueError(f"tensor_split must have one share for each device ({names}), not {count}")
