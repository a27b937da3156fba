"""Model files: finding, downloading, converting and reading them."""

from gpullm.files.metadata import Metadata
from gpullm.files.reader import GgufFile
from gpullm.files.sources import locate

__all__ = ["GgufFile", "Metadata", "locate"]
