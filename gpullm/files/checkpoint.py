"""A model as transformers saves it: a folder with JSON files and safetensors."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from gpullm.errors import ModelError, UnsupportedError
from gpullm.files.input_file import InputFile

_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "U8": np.uint8, "I64": np.int64}
_TYPES |= {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": ml_dtypes.float8_e8m0fnu}
_IN_HUB_CACHE = re.compile(r".*/models--.+?--([^/]+)/snapshots/[^/]+")


class ModelFolder:
    """A checkpoint's folder, with access to everything but the weights."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = self.json("config.json")
        downloaded = _IN_HUB_CACHE.fullmatch(path.resolve().as_posix())
        self.name = downloaded[1] if downloaded else path.resolve().name

    @property
    def has_vision_tower(self) -> bool:
        """Whether config.json describes a vision tower."""
        return isinstance(self.config.get("vision_config"), dict)

    def json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        """Return a JSON file's object. A missing file that is not `required` gives an empty one."""
        path = self.path / name
        return dict(read_json(path)) if required or path.exists() else {}

    def text(self, name: str) -> str:
        """Return a text file's content, or "" if there is no such file."""
        if not (path := self.path / name).exists():
            return ""
        try:
            is_wide = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            return path.read_text("utf-16" if is_wide else "utf-8-sig")
        except OSError as error:
            raise ModelError(f"{path}: {error.strerror}") from None
        except UnicodeError:
            raise ModelError(f"{path} is neither UTF-8 nor UTF-16 with a BOM; save it as UTF-8") from None


class Safetensors:
    """The tensors of some safetensors files."""

    def __init__(self, shards: Iterable[Path]) -> None:
        self._places: dict[str, tuple[InputFile, int]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        for shard in shards:
            try:
                # The library checks the header against the file, but does not tell where a tensor lies.
                file = InputFile(shard)
                with safe_open(shard, "numpy") as checked:
                    names = checked.keys()
            except (OSError, SafetensorError, ModelError) as error:
                raise ModelError(f"{shard}: missing, truncated or not safetensors ({error})") from None
            size = int.from_bytes(file.read(0, 8).tobytes(), "little")
            header = json.loads(file.read(8, size).tobytes())
            for name in names:
                self._places[name] = file, 8 + size + header[name]["data_offsets"][0]
                self.shapes[name], self.dtypes[name] = tuple(header[name]["shape"]), header[name]["dtype"]

    def require(self, name: str, *dtypes: str) -> None:
        """Raise unless the tensor exists and has one of these types."""
        if name not in self.dtypes:
            raise ModelError(f"there is no tensor {name}")
        if self.dtypes[name] not in dtypes:
            raise UnsupportedError(f"cannot convert {name}, which is {self.dtypes[name]} and not {' or '.join(dtypes)}")

    @contextmanager
    def reading(self, name: str, start: int, stop: int) -> Iterator[np.ndarray]:
        """Yield a range of a tensor's values, valid only within the block."""
        (file, offset), dtype = self._places[name], np.dtype(_TYPES[self.dtypes[name]])
        with file.reading(offset + start * dtype.itemsize, (stop - start) * dtype.itemsize) as data:
            yield data.view(dtype)


class Checkpoint(ModelFolder, Safetensors):
    """A checkpoint's folder with its safetensors weights, in one file or in shards."""

    def __init__(self, path: Path) -> None:
        ModelFolder.__init__(self, path)
        shards = self.json("model.safetensors.index.json", required=False).get("weight_map", {})
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise ModelError(f"{path}: the weight_map of model.safetensors.index.json does not name files")
        Safetensors.__init__(self, [path / name for name in sorted(set(shards.values())) or ["model.safetensors"]])


def read_json(path: Path, kind: type = dict) -> Any:
    """Return a JSON file's content, which must be of this kind, or raise `ModelError`."""
    try:
        content = json.loads(path.read_bytes())  # given bytes, it knows a BOM and UTF-16
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path}: not valid JSON ({error})") from None
    if not isinstance(content, kind):
        raise ModelError(f"{path}: not a JSON {'object' if kind is dict else 'array'}")
    return content
