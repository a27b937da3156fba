"""A model as transformers saves it: a folder with JSON files and safetensors."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (importing it teaches NumPy bfloat16, which safetensors then finds by name)
import numpy as np
from safetensors import SafetensorError, safe_open

from gpullm.errors import ModelError, UnsupportedError


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = self.json("config.json")
        shards = self.json("model.safetensors.index.json", required=False).get("weight_map", {})
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise ModelError(f"{folder}: the weight_map of model.safetensors.index.json does not name files")
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        for path in (folder / name for name in sorted(set(shards.values())) or ["model.safetensors"]):
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.keys():  # noqa: SIM118  (it is no mapping)
                        tensor = file.get_slice(name)
                        if tensor.get_dtype() not in ("F32", "F16", "BF16"):
                            raise UnsupportedError(f"{path}: {name} is {tensor.get_dtype()}; only floats are converted")
                        self._files[name], self.shapes[name] = path, tuple(tensor.get_shape())
                        self.dtypes[name] = tensor.get_dtype()
            except (OSError, SafetensorError) as error:
                raise ModelError(f"{path}: missing, truncated or not safetensors ({error})") from None

    def json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        path = self.folder / name
        return read_json(path) if required or path.exists() else {}

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        """A run along a tensor's first axis, in its own type. No file stays mapped, so pages do not add up."""
        with safe_open(self._files[name], "numpy") as file:
            return np.asarray(file.get_slice(name)[start:stop])


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # given bytes, it knows a BOM and UTF-16
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path}: not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path}: not a JSON object")
    return content
