"""Model files: downloading, reading and writing them."""

from gpullm.files.arrays import ArrayFile
from gpullm.files.fingerprint import fingerprint, weights_digest
from gpullm.files.metadata import Metadata
from gpullm.files.projector import ProjectorFile
from gpullm.files.reader import GgufFile, ModelFile

__all__ = ["ArrayFile", "GgufFile", "Metadata", "ModelFile", "ProjectorFile", "fingerprint", "weights_digest"]
