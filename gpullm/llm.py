"""The public face: a loaded model, and its sequences."""

import logging
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, NoReturn, Self

import numpy as np

from gpullm.arguments import flag, whole_number
from gpullm.backends import MAX_THREADS, Devices
from gpullm.conversion import locate
from gpullm.engine import Chunk, Completion, DevicePlan, Engine, Generation, checked_wishes
from gpullm.files import GgufFile, Metadata
from gpullm.models import load_model
from gpullm.progress import cancellable, no_progress
from gpullm.sampling import Sampler, SamplingParams
from gpullm.tokenizers import Tokenizer, token_array

logger = logging.getLogger(__name__)


class LLM:
    """A language model, loaded on one device or several. Use it as a context manager, or call `close`.

    Args:
        model: A GGUF file (any shard of a split one), a folder of safetensors, or a hub name, `owner/repo[:QUANT]`.
            Safetensors are converted once and cached, as Q8_0 unless `:QUANT` says otherwise.
        device: `"auto"`, `"cpu"`, `"cuda"`, `"cuda:1"`, a list of those, or `"reference"` (NumPy, for checking
            results). A list shares the layers in its order, and its first is the main one, which has the output.
        gpu_layers: How many of the last layers go to GPUs, or -1 for all. By default as many as fit.
        tensor_split: Each device's share of those layers. By default the devices end up equally full.
        cpu_experts: Keep the experts on the CPU: of all layers, or of so many of the first. By default only to fit.
        context_length: The most tokens in one sequence. By default the trained length, up to 32,768.
        max_sequences: The most sequences that may be open at once.
        cache_tokens: The size of the cache that all sequences share.
        kv_cache_type: `"f16"`, `"bf16"`, `"f32"`, `"q8_0"`, `"q5_1"`, `"q5_0"`, `"q4_1"`, `"q4_0"` or `"iq4_nl"`.
        threads: For work on the CPU. By default the physical cores that the process may use.
        metadata_overrides: GGUF keys, with values to use in place of the file's.
        mmap: Map the file while loading. Otherwise it is read.
        mlock: Keep the weights that are on the CPU from being swapped out.
        progress: Called as `progress(stage, done, total)` while downloading, converting, loading and compiling.
            An exception from it abandons that work, and so does returning False, with a `CancelledError`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str | Sequence[str] = "auto",
        gpu_layers: int | None = None,
        tensor_split: Sequence[float] | None = None,
        cpu_experts: bool | int | None = None,
        context_length: int | None = None,
        max_sequences: int | None = None,
        cache_tokens: int | None = None,
        kv_cache_type: str = "f16",
        threads: int | None = None,
        metadata_overrides: Mapping[str, Any] | None = None,
        mmap: bool = True,
        mlock: bool = False,
        progress: Callable[[str, int, int], object] | None = None,
    ) -> None:
        if not isinstance(metadata_overrides, Mapping | None):
            raise TypeError(f"metadata_overrides must be a dict, not {type(metadata_overrides).__name__}")
        if progress is not None and not callable(progress):
            raise TypeError(f"progress must be callable, not {type(progress).__name__}")
        progress = no_progress if progress is None else cancellable(progress)
        mmap, mlock = flag("mmap", mmap), flag("mlock", mlock)
        overrides = {
            key: value.item() if isinstance(value, np.generic) else value
            for key, value in (metadata_overrides or {}).items()
        }

        # The device comes first, so that nobody waits for a download to hear that it cannot be used.
        devices = Devices(device, threads=whole_number("threads", threads, 1, MAX_THREADS))
        try:
            wishes = checked_wishes(
                devices,
                context_length=context_length,
                max_sequences=max_sequences,
                cache_tokens=cache_tokens,
                kv_cache_type=kv_cache_type,
                gpu_layers=gpu_layers,
                tensor_split=tensor_split,
                cpu_experts=cpu_experts,
            )
            with closing(GgufFile(locate(model, progress), is_mapped=mmap)) as file:
                self._metadata = Metadata({**file.metadata, **overrides})
                decoder = load_model(file, self._metadata)
                self._tokenizer = Tokenizer(self._metadata)
                # This checks the file's sampling defaults now, and not at the first request.
                Sampler(SamplingParams(), self._metadata, ())
                self._engine = Engine(decoder, devices, wishes, progress, mlock=mlock)
        except BaseException:
            devices.close()
            raise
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
        """The main device, such as `"cpu"` or `"cuda:0"`: the one that computes the logits."""
        return next(share.device for share in self.placement if share.has_output)

    @property
    def placement(self) -> tuple[DevicePlan, ...]:
        """What each device holds."""
        return self._engine.shares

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
