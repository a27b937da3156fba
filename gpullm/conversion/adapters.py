"""Opening an adapter from whatever a user has: a GGUF file, a PEFT folder, a hub name, or arrays."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gpullm.arguments import checked_floats, checked_layers
from gpullm.conversion import hub_models
from gpullm.conversion.hub_models import HubName
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import ArrayFile, GgufFile, ModelFile
from gpullm.files.hub_choice import PEFT_FILES
from gpullm.progress import Progress
from gpullm.storage import user_path

AdapterSource = str | os.PathLike[str] | Mapping[str, Any]

_PEFT_FILES = *PEFT_FILES, "adapter_model.bin"


def find_adapter(name: str | os.PathLike[str], folder: Path = Path()) -> Path | str | None:
    """Return the path that a name means from a folder, or else the name if it could be the hub's, or else None."""
    if os.fspath(name) and os.path.exists(path := folder / user_path(name)):  # noqa: PTH110
        return path
    return name if isinstance(name, str) and HubName.parse(name) else None


def locate_adapter(name: str | os.PathLike[str], progress: Progress) -> Path:
    """Return an adapter's file or folder, after downloading it if it is on the hub. Local paths take precedence."""
    if isinstance(found := find_adapter(name), str) and (hub_name := HubName.parse(found)):
        return hub_models.locate_adapter(hub_name, progress)
    if not found:
        raise ModelError(f"{user_path(name)}: no such file or folder")
    return Path(found)


def open_adapter(source: Path | Mapping[str, Any], config: Any, model: ModelFile) -> GgufFile:
    """Return an adapter's tensors under GGUF's names. Arrays may have a `config`: PEFT's own, or a dict."""
    if config is not None and isinstance(source, Path):
        raise ValueError("config goes with a dict of arrays; a file or a folder has its own")
    if isinstance(source, Path) and not _is_peft(source):
        return GgufFile(source)

    from gpullm.conversion.peft import convert_lora  # which a plain load need not wait for
    from gpullm.conversion.peft_files import PeftAdapter

    if not isinstance(source, Path):
        if not isinstance(config := config.to_dict() if hasattr(config, "to_dict") else config, Mapping | None):
            raise TypeError(f"config must be a LoraConfig or a dict, not {type(config).__name__}")
        return convert_lora(PeftAdapter(source, config), model)
    with naming_errors(source):
        if source.is_file() and source.name not in _PEFT_FILES:
            raise ModelError("an adapter is a GGUF file, or PEFT's folder; give any other tensors as a dict")
        return convert_lora(PeftAdapter.read(source if source.is_dir() else source.parent), model)


def control_vector(directions: Mapping[int, Any], layers: int, size: int) -> ArrayFile:
    """Return the control vector with these directions, for a model of so many blocks and with this residual size."""
    if not isinstance(directions, Mapping):
        raise TypeError(f"directions must be a dict from layers to vectors, not {type(directions).__name__}")
    if not directions:
        raise ValueError("directions is empty")
    arrays: dict[str, np.ndarray] = {}
    for layer, given in zip(checked_layers(directions, layers), directions.values(), strict=True):
        if (vector := checked_floats(f"the direction of layer {layer}", given)).shape != (size,):
            raise ValueError(f"the direction of layer {layer} must be [{size}], not {list(vector.shape)}")
        if arrays.setdefault(f"direction.{layer}", vector) is not vector:
            raise ValueError(f"layer {layer} has two directions")
    return ArrayFile({"general.architecture": "controlvector"}, arrays)


@contextmanager
def naming_errors(path: Path | None) -> Iterator[None]:
    """Put an adapter's path, if it has one, in front of an error's message."""
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        if path is None or str(error).startswith(f"{path}/"):
            raise
        raise type(error)(f"{path}: {error}") from None


def _is_peft(path: Path) -> bool:
    return path.is_dir() or path.suffix == ".safetensors" or path.name in _PEFT_FILES
