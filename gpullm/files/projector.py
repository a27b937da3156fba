"""A vision projector on disk: llama.cpp's mmproj file."""

from pathlib import Path

from gpullm.errors import ModelError
from gpullm.files.reader import GgufFile


class ProjectorFile(GgufFile):
    """A vision projector, with the keys and tensor names of llama.cpp's mmproj files."""

    def __init__(self, path: Path, *, is_mapped: bool = True) -> None:
        super().__init__(path, is_mapped=is_mapped)
        if self.metadata.get("general.architecture") != "clip":
            self.close()
            raise ModelError(f"{path} is not a vision projector (an mmproj file)")
