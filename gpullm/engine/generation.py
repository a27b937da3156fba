"""One request, from its prompt to its last chunk: run, sample, emit."""

import time
from collections.abc import Generator

import numpy as np

from gpullm.engine.engine import Engine
from gpullm.engine.results import Chunk, FinishReason, Timings, Usage
from gpullm.engine.text import TextStream
from gpullm.errors import ContextOverflowError
from gpullm.sampling import Sampler, SamplingParams
from gpullm.tokenizers import Tokenizer


class Generation:
    """Making one checks the request. Nothing runs, and nothing is held, until `chunks` is iterated."""

    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, sampler: Sampler, prompt: np.ndarray, params: SamplingParams
    ) -> None:
        engine.require_open()
        if not len(prompt):
            raise ValueError("the prompt has no tokens")
        if (room := engine.memory.context_length - len(prompt)) < 1:
            raise ContextOverflowError(
                f"the prompt has {len(prompt)} tokens, which leaves no room in the context of {len(prompt) + room}"
            )
        self._engine, self._tokenizer, self._sampler, self._prompt = engine, tokenizer, sampler, prompt
        self._limit = room if params.max_tokens is None else min(room, params.max_tokens)
        self._text = TextStream(params.stop)
        self._seconds = dict.fromkeys(("planning", "prompt", "decode", "sampling"), 0.0)

    def chunks(self) -> Generator[Chunk, None, None]:
        if self._limit:
            last = yield from self._generate()
        else:
            last = self._last_chunk("", [], 0, "length")
        yield last

    def _generate(self) -> Generator[Chunk, None, Chunk]:
        """Yields all chunks but the last, which it returns, so that the sequence is free when the caller sees that."""
        sequence, pending, count = self._engine.open(self), self._prompt, 0
        try:
            while True:
                start, planned = time.perf_counter(), self._engine.planning_seconds
                logits = self._engine.append(sequence, pending)
                computed, planning = time.perf_counter(), self._engine.planning_seconds - planned
                token = self._sampler.sample(logits[0])
                self._seconds["planning"] += planning
                self._seconds["decode" if count else "prompt"] += max(0.0, computed - start - planning)
                self._seconds["sampling"] += time.perf_counter() - computed

                count += 1
                has_ended = token in self._tokenizer.end_tokens
                data = b"" if has_ended else self._tokenizer.token_bytes(token)
                text = self._text.add(data, is_last=has_ended or count == self._limit)
                if has_ended or self._text.has_stopped:
                    return self._last_chunk(text, [token], count, "stop")
                if count == self._limit:
                    return self._last_chunk(text, [token], count, "length")
                yield Chunk(text=text, tokens=[token])
                pending = np.array([token], np.int32)
        finally:
            sequence.close()

    def _last_chunk(self, text: str, tokens: list[int], count: int, reason: FinishReason) -> Chunk:
        usage = Usage(prompt_tokens=len(self._prompt), completion_tokens=count)
        return Chunk(text=text, tokens=tokens, finish_reason=reason, usage=usage, timings=Timings(**self._seconds))
