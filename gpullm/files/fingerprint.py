"""A short name for what a file computes, which takes milliseconds at any size."""

import hashlib
import json

import numpy as np

from gpullm.files.metadata import Metadata
from gpullm.files.reader import GgufFile

_SAMPLE_BYTES = 2048


def fingerprint(file: GgufFile, metadata: Metadata) -> str:
    """Of the architecture's keys, and of each tensor's name, type, shape, and first, middle and last bytes.

    State files hold it, so it must never change for a file that has one today.
    """
    stems = f"{metadata.text('general.architecture')}.", "adapter.lora."
    settings = {key: value for key, value in metadata.items() if key.startswith(stems)}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=lambda x: np.asarray(x).tolist()).encode())
    for name, entry in sorted(file.tensors.items()):
        digest.update(json.dumps([name, entry.dtype, entry.shape]).encode())
        last = max(0, entry.size - _SAMPLE_BYTES)
        for start in (0, last // 2, last):
            with file.reading(name, start, min(entry.size, start + _SAMPLE_BYTES)) as data:
                digest.update(data.data)
    return digest.hexdigest()
