"""Model files: downloading, reading and writing them."""

from gpullm.files.fingerprint import fingerprint
from gpullm.files.metadata import Metadata
from gpullm.files.reader import GgufFile

__all__ = ["GgufFile", "Metadata", "fingerprint"]
