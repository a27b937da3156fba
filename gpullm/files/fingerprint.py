"""The identity of a model or an adapter: a quick fingerprint, and a digest of all its weights."""

import hashlib
import json
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from gpullm.files.metadata import Metadata
from gpullm.files.reader import GgufFile
from gpullm.progress import Progress, no_progress, track
from gpullm.storage import atomic_write, cache_root

_SAMPLE_BYTES = 2048
_CHUNK_BYTES = 1 << 24
_BYTES_WORTH_PROGRESS = 1 << 30
_MAX_THREADS = 8
_SETTLING_SECONDS = 2  # some file systems have timestamps this coarse
_MEMO_VERSION = 1


def fingerprint(file: GgufFile, metadata: Metadata) -> str:
    """Return a hash of the architecture's keys, and of each tensor's name, type, shape, and a few of its bytes.

    State files hold it, so it must never change for a file that already has one.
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


def weights_digest(file: GgufFile, progress: Progress = no_progress, threads: int = 1) -> str:
    """Return a hash of every byte of every tensor. State files hold it, so it must never change either.

    That takes one pass over the file, so the cache remembers it for as long as the file's inode, size and times stay.
    """
    if not file.statuses:  # it is in memory
        return _hash_weights(file, progress, threads)
    stamps = [[one.st_dev, one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns] for one in file.statuses]
    memo = cache_root() / "digests" / "{1}-{2}{0}.json".format(file.part, *stamps[0])
    with suppress(OSError, ValueError, TypeError):
        version, known_stamps, digest = json.loads(memo.read_bytes())
        if (version, known_stamps) == (_MEMO_VERSION, stamps):
            return str(digest)
    has_settled = all(time.time() - one.st_ctime > _SETTLING_SECONDS for one in file.statuses)
    digest = _hash_weights(file, progress, threads)
    if has_settled:
        with suppress(OSError), atomic_write(memo) as partial:
            partial.write_text(json.dumps([_MEMO_VERSION, stamps, digest]))
    return digest


def _hash_weights(file: GgufFile, progress: Progress, threads: int) -> str:
    """Hash the CRC-32 of each chunk, which is twice as fast as SHA-256. Tensors' names and order do not count."""

    def checksum(name: str, start: int) -> int:
        with file.reading(name, start, min(start + _CHUNK_BYTES, file.tensors[name].size)) as data:
            return zlib.crc32(data.data)

    is_long = sum(entry.size for entry in file.tensors.values()) > _BYTES_WORTH_PROGRESS
    pool = ThreadPoolExecutor(min(threads, _MAX_THREADS))  # each reserves an arena, which `ulimit -v` counts
    try:
        jobs = [
            [pool.submit(checksum, name, start) for start in range(0, entry.size, _CHUNK_BYTES)]
            for name, entry in file.tensors.items()
        ]
        tracked = track(jobs, "Checking weights", progress if is_long else no_progress)
        checksums = sorted([job.result() for job in pieces] for pieces in tracked)
    finally:
        pool.shutdown(cancel_futures=True)
    return hashlib.sha256(json.dumps(checksums).encode()).hexdigest()
