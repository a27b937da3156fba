"""Model files: finding, downloading, converting and reading them."""

from gpullm.files.locate import locate
from gpullm.files.metadata import Metadata
from gpullm.files.reader import GgufFile

__all__ = ["GgufFile", "Metadata", "locate"]
