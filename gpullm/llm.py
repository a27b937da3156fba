"""The public face: a loaded model, and its sequences."""

import logging
import os
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, NoReturn, Self

import numpy as np

from gpullm.arguments import flag, whole_number
from gpullm.backends import MAX_THREADS, open_backend
from gpullm.conversion import locate
from gpullm.engine import Chunk, Completion, Engine, Generation, Limits
from gpullm.files import GgufFile, Metadata
from gpullm.models import load_model
from gpullm.progress import no_progress
from gpullm.sampling import Sampler, SamplingParams
from gpullm.tokenizers import Tokenizer, token_array

logger = logging.getLogger(__name__)

_CACHE_TYPES = ("f16", "bf16", "f32")


class LLM:
    """A language model, loaded on a device. Use it as a context manager, or call `close`.

    Args:
        model: A GGUF file (any shard of a split one), a folder of safetensors, or a hub name, `owner/repo[:QUANT]`.
            Safetensors are converted once and cached, as Q8_0 unless `:QUANT` says otherwise.
        device: `"auto"`, `"cpu"`, `"cuda"`, `"cuda:1"`, or `"reference"` (NumPy, for checking results).
        context_length: The most tokens in one sequence. By default the trained length, up to 32,768.
        max_sequences: The most sequences that may be open at once.
        cache_tokens: The size of the cache that all sequences share.
        kv_cache_type: `"f16"`, `"bf16"` or `"f32"`.
        threads: For work on the CPU. By default the physical cores that the process may use.
        metadata_overrides: GGUF keys, with values to use in place of the file's.
        progress: Called as `progress(stage, done, total)` while downloading, converting, loading and compiling.
            An exception from it abandons that work.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        context_length: int | None = None,
        max_sequences: int | None = None,
        cache_tokens: int | None = None,
        kv_cache_type: str = "f16",
        threads: int | None = None,
        metadata_overrides: Mapping[str, Any] | None = None,
        progress: Callable[[str, int, int], object] | None = None,
    ) -> None:
        limits = Limits(
            whole_number("context_length", context_length, 1),
            whole_number("max_sequences", max_sequences, 1),
            whole_number("cache_tokens", cache_tokens, 1, 2**31 - 1),
        )
        if kv_cache_type not in _CACHE_TYPES:
            raise ValueError(f"kv_cache_type must be one of {', '.join(_CACHE_TYPES)}, not {kv_cache_type!r}")
        if not isinstance(metadata_overrides, Mapping | None):
            raise TypeError(f"metadata_overrides must be a dict, not {type(metadata_overrides).__name__}")
        if progress is not None and not callable(progress):
            raise TypeError(f"progress must be callable, not {type(progress).__name__}")
        progress = progress or no_progress
        overrides = {
            key: value.item() if isinstance(value, np.generic) else value
            for key, value in (metadata_overrides or {}).items()
        }

        # The device comes first, so that nobody waits for a download to hear that it cannot be used.
        backend = open_backend(device, threads=whole_number("threads", threads, 1, MAX_THREADS))
        try:
            file = GgufFile(locate(model, progress))
            self._metadata = Metadata({**file.metadata, **overrides})
            decoder = load_model(file, self._metadata)
            self._tokenizer = Tokenizer(self._metadata)
            # This checks the file's sampling defaults now, and not at the first request.
            Sampler(SamplingParams(), self._metadata, ())
            cache_type = kv_cache_type.upper()
            self._engine = Engine(decoder, backend, limits, cache_type, progress, lambda leaf: file.release(leaf.name))
        except BaseException:
            backend.close()
            raise
        self._device = backend.name
        for key in overrides.keys() - file.metadata.keys() - self._metadata.consulted:
            logger.warning("the override of %s has no effect: the file has no such key, and gpullm reads none", key)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The file's GGUF keys, with any overrides."""
        return self._metadata

    @property
    def context_length(self) -> int:
        return self._engine.memory.context_length

    @property
    def device(self) -> str:
        """Where the model runs, such as `"cpu"` or `"cuda:0"`."""
        return self._device

    def generate(self, prompt: str | Iterable[int], params: SamplingParams | None = None) -> Completion:
        """Continue a prompt: a string (special tokens parsed, BOS added if the model asks), or ids as they are."""
        chunks = list(self.stream(prompt, params))
        last = chunks[-1]
        assert last.finish_reason and last.usage and last.timings
        return Completion(
            text="".join(chunk.text for chunk in chunks),
            tokens=[token for chunk in chunks for token in chunk.tokens],
            finish_reason=last.finish_reason,
            usage=last.usage,
            timings=last.timings,
        )

    def stream(self, prompt: str | Iterable[int], params: SamplingParams | None = None) -> Generator[Chunk, None, None]:
        """As `generate`, piece by piece. A bad request raises here and now. Closing the stream cancels it."""
        if not isinstance(params, SamplingParams | None):
            raise TypeError(f"params must be SamplingParams, not {type(params).__name__}")
        params = params or SamplingParams()
        tokens = token_array(
            self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt, len(self._tokenizer)
        )
        sampler = Sampler(params, self._metadata, self._tokenizer.end_tokens)
        return Generation(self._engine, self._tokenizer, sampler, tokens, params).chunks()

    def sequence(self) -> "TokenSequence":
        """An empty sequence under manual control."""
        return TokenSequence(self._engine, len(self._tokenizer))

    def close(self) -> None:
        """Free the weights, the cache and the threads. A step that is running finishes first."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class TokenSequence:
    """Tokens in, logits out. It comes from `LLM.sequence`, and holds its cache until closed or dropped."""

    def __init__(self, engine: Engine, vocabulary: int) -> None:
        self._engine, self._vocabulary = engine, vocabulary
        self._state = engine.open(self)

    def append(self, tokens: Iterable[int], *, all_logits: bool = False) -> np.ndarray:
        """Float32 logits: `[1, vocabulary]` for the last token, or `[len(tokens), vocabulary]` with `all_logits`.

        If it raises, the sequence is as it was.
        """
        if not len(checked := token_array(tokens, self._vocabulary)):
            raise ValueError("there are no tokens to append")
        return self._engine.append(self._state, checked, all_logits=flag("all_logits", all_logits))

    def __len__(self) -> int:
        return 0 if self._state.is_closed else len(self._state.slots)

    def close(self) -> None:
        self._state.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sequence lives in its model's cache, and cannot be copied or pickled")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
