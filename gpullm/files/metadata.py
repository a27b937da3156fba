"""A file's key-value pairs, with readers that check each value's type and range."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gpullm.errors import ModelError

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Metadata(Mapping[str, Any]):
    """A mapping of metadata. Scalars and strings are Python's, numeric arrays are NumPy's, and other arrays are tuples.

    A reader without a default requires its key. Every error is a `ModelError` that names the key.
    """

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = dict(entries)
        self.consulted: set[str] = set()  # the keys that a reader was asked for

    def __getitem__(self, key: str) -> Any:
        return self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{key!r}: {reprlib.repr(value)}" for key, value in self.items()) + "}"

    def overridden(self, overrides: Mapping[str, Any]) -> "Metadata":
        """Return a copy with other values for some keys. A value of None removes its key."""
        return Metadata({key: value for key, value in {**self, **overrides}.items() if value is not None})

    def integer(
        self, key: str, default: int | None = None, *, minimum: int = 1, maximum: int = 2**31 - 1, at: int | None = None
    ) -> int:
        """Return an integer of any bit width. With `at`, the value may also be a per-layer array to index."""
        value = self._value(key, default)
        if at is not None and isinstance(value, np.ndarray) and at < len(value):
            value = value[at].item()
        self._require(
            key, type(value) is int and minimum <= value <= maximum, f"a whole number from {minimum} to {maximum}"
        )
        return int(value)

    def real(self, key: str, default: float | None = None) -> float:
        """Return a number within the range of float32, which is what kernels get."""
        value = self._value(key, default)
        self._require(key, type(value) in (int, float) and abs(value) <= _FLOAT32_MAX, "a finite number in float32")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        """Return a number that is above zero even in float32."""
        value = self.real(key, default)
        self._require(key, float(np.float32(value)) > 0, "above zero in float32")
        return value

    def flag(self, key: str, default: bool) -> bool:
        """Return a boolean."""
        value = self._value(key, default)
        self._require(key, type(value) is bool, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        """Return a string."""
        value = self._value(key, default)
        self._require(key, type(value) is str, "a string")
        return str(value)

    def texts(self, key: str) -> tuple[str, ...]:
        """Return an array of strings."""
        value = self._value(key, None)
        self._require(key, isinstance(value, tuple | list) and set(map(type, value)) <= {str}, "an array of strings")
        return tuple(value)

    def numbers(self, key: str, count: int, default: float) -> list[Any]:
        """Return an array of `count` numbers, all `default` if the key is missing."""
        value = self._value(key, np.full(count, default))
        self._require(key, isinstance(value, np.ndarray) and value.shape == (count,), f"an array of {count} numbers")
        return list(value.tolist())

    def ids(self, key: str) -> set[int]:
        """Return a set of token ids, which is empty if the key is missing."""
        value = self._value(key, np.zeros(0, np.int32))
        is_flat = isinstance(value, np.ndarray) and value.ndim == 1
        self._require(key, is_flat and (value.dtype.kind in "iu" or not value.size), "an array of token ids")
        return set(value.tolist())

    def blob(self, key: str) -> bytes:
        """Return an array of bytes, which is empty if the key is missing."""
        value = self._value(key, np.zeros(0, np.uint8))
        self._require(key, isinstance(value, np.ndarray) and value.dtype in (np.uint8, np.int8), "an array of bytes")
        return bytes(value.tobytes())

    def token_texts(self) -> tuple[str, ...]:
        """Return each token's text. The texts are empty if the model has no tokenizer."""
        if self.text("tokenizer.ggml.model", "") in ("none", "no_vocab"):
            return ("",) * self.integer(f"{self.text('general.architecture')}.vocab_size", maximum=1 << 22)
        texts = self.texts("tokenizer.ggml.tokens")
        self._require("tokenizer.ggml.tokens", bool(texts), "an array of at least one string")
        return texts

    def _value(self, key: str, default: Any) -> Any:
        self.consulted.add(key)
        if default is None and key not in self:
            raise ModelError(f"the metadata key {key} is missing")
        return self.get(key, default)

    def _require(self, key: str, holds: bool, wanted: str) -> None:
        if not holds:
            found = reprlib.repr(self[key]) if key in self else "missing, and its default does not fit"
            raise ModelError(f"the metadata key {key} must be {wanted}, but is {found}")
