"""`LocalModel`: a model whose files are on this machine."""

import glob
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gpullm.files.reader import SHARD_NAME
from gpullm.preset import Preset

Owner = Literal["gpullm", "ollama", "user"]


@dataclass(frozen=True, kw_only=True)
class LocalModel:
    """A model on this machine. `LLM` takes it in place of a name, and then resolves nothing.

    Attributes:
        name: The name by which `LLM` finds it.
        path: Its GGUF file, or the first shard.
        size: The bytes of that file, with all its shards and with a vision projector that is stored for it.
        modified: When it was last pulled or written, in seconds since the epoch.
        owner: `"gpullm"` for what was downloaded or converted, `"ollama"`, or `"user"` for a path or a Modelfile.
        preset: What its Modelfile, or Ollama's store, sets beside the weights.
        source: The name on the hub or the checkpoint's folder that it came from, if it did.
        mmproj: The vision projector that its Modelfile, or Ollama's store, names.
    """

    name: str
    path: Path
    size: int
    modified: float
    owner: Owner
    preset: Preset = field(default_factory=Preset, hash=False)
    source: str | Path | None = None
    mmproj: str | Path | None = None


def describe(
    name: str, path: Path, owner: Owner, dated: Path | None = None, projector: Path | None = None
) -> LocalModel:
    """Return the model in a GGUF file. Its time is that of `dated`, which by default is the same file.

    Its size includes that of `projector`, if that file exists.
    """
    size, modified = path.stat().st_size, (dated or path).stat().st_mtime
    if shard := SHARD_NAME.fullmatch(path.name):
        shards = path.parent.glob(f"{glob.escape(shard['stem'])}-?????-of-{shard['count']}.gguf")
        size = sum(one.stat().st_size for one in shards if one.exists())
    size += projector.stat().st_size if projector and projector.exists() else 0
    return LocalModel(name=name, path=path, size=size, modified=modified, owner=owner)
