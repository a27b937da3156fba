"""Random numbers that can be read ahead."""

import hashlib


class RandomStream:
    """The n-th number is a hash of the name, the seed and n. Its 24 bits fit a float32 exactly."""

    def __init__(self, name: bytes, seed: int) -> None:
        self._key, self._position = b"%s %x " % (name, seed), 0

    def peek(self, ahead: int = 0) -> float:
        """In [0, 1)."""
        digest = hashlib.blake2s(self._key + b"%d" % (self._position + ahead), digest_size=3).digest()
        return int.from_bytes(digest) / 2**24

    def advance(self) -> None:
        self._position += 1
