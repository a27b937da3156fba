"""`TokenSequence`: one sequence of the KV cache, under manual control."""

import os
import threading
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import eq
from pathlib import Path
from typing import NoReturn, Self

import numpy as np
import numpy.typing as npt

from gpullm.arguments import checked_floats, checked_layers, flag, required_int
from gpullm.chat import Chat
from gpullm.engine import Chunk, Completion, state_file
from gpullm.engine.batch import BatchKey
from gpullm.engine.generation import Generation
from gpullm.engine.processor import ChatTokens, InputProcessor, Prompt, checked_params, completion
from gpullm.engine.tasks import Evaluation
from gpullm.kv_cache import VECTOR, SequenceState
from gpullm.kv_cache.images import ImageToken
from gpullm.models import Adapter
from gpullm.records import short_repr
from gpullm.sampling import SamplingParams
from gpullm.storage import user_path

_SHOWN_TOKENS = 16  # in a repr


class TokenSequence:
    """A sequence that takes tokens and gives logits. It comes from `LLM.sequence`, and holds its cache until closed.

    Ranges are half-open, and count positions. A call that raises leaves the sequence as it was.
    """

    def __init__(
        self, processor: InputProcessor, adapters: Sequence[Adapter], origin: "TokenSequence | Path | None"
    ) -> None:
        self._processor, self._engine, self._runner = processor, processor.engine, processor.engine.runner
        self._context, self._adapters = processor.context(adapters), tuple(adapters)
        self._state, self._lock, self._is_streaming = SequenceState(), threading.Lock(), False
        self._release, kv = self._engine.release_when_dropped(self, self._state), self._runner.kv
        try:
            if isinstance(origin, TokenSequence):
                with origin._exclusive():
                    origin._on_engine(partial(kv.fork, origin._state, self._state))
                return
            processor.require_logits()
            file = state_file.StateFile(origin, self._runner, *self._origin()) if origin else None
            self._engine.call(partial(kv.open, self._state))
            if file:
                self._engine.call(partial(file.restore, self._state, self._context.adapters))
        except BaseException:
            self.close()
            raise

    @property
    def tokens(self) -> list[int]:
        """Its tokens in order of position, with -1 for each embedding, an image's too."""
        return [max(token, VECTOR) for token in self._state.tokens] if self._is_open else []

    @property
    def positions(self) -> list[int]:
        """The position of each token."""
        return list(self._state.positions) if self._is_open else []

    def __len__(self) -> int:
        return len(self._state) if self._is_open else 0

    def __repr__(self) -> str:
        if not self._is_open:
            return short_repr(self, closed=True)
        tokenizer, last = self._processor.tokenizer, [token for token in self.tokens[-_SHOWN_TOKENS:] if token >= 0]
        ending = tokenizer.decode(last, special=True) if tokenizer.has_text else last
        return short_repr(self, length=len(self), ending=ending or None, adapters=self._adapters or None)

    def append(self, tokens: Iterable[int], *, all_logits: bool = False) -> np.ndarray:
        """Append tokens. Return float32 logits: `[1, vocabulary]` for the last, or with `all_logits` a row for each."""
        return self._evaluate(self._checked(tokens), BatchKey(), all_logits)

    def append_embeddings(self, vectors: npt.ArrayLike, *, all_logits: bool = False) -> np.ndarray:
        """Append `[count, hidden size]` vectors in place of tokens' embeddings, and return logits as `append` does."""
        given = checked_floats("vectors", vectors)
        if given.ndim != 2 or given.shape[1] != self._runner.model.hidden_size or not len(given):
            raise ValueError(f"vectors must be [count, {self._runner.model.hidden_size}], not {list(given.shape)}")
        return self._evaluate(given, BatchKey(), all_logits)

    def hidden_states(self, tokens: Iterable[int], *, layers: Iterable[int]) -> np.ndarray:
        """Append, and give float32 `[len(layers), len(tokens), width]`: the residual stream after those blocks.

        Blocks count from 0, or from the end if negative. The model's final norm is not applied.
        """
        chosen = checked_layers(layers, self._runner.model.layers)
        return self._evaluate(self._checked(tokens), BatchKey(hidden_layers=chosen), False)

    def generate(self, prompt: Prompt, params: SamplingParams | None = None) -> Completion:
        """Append a prompt, which may be empty, and continue. Afterwards the sequence ends in the completion's tokens.

        A string gets a BOS only at the start of the sequence. A `Chat` is the whole conversation: the sequence keeps
        the tokens that it starts with, and loses any others. If this raises, its own tokens are removed, but what it
        did to the earlier ones stays.
        """
        with self._exclusive():
            return completion(*self._engine.run([self._generation(prompt, params)]))

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Generator[Chunk, None, None]:
        """Do what `generate` does, piece by piece, from the first `next`. Closing it early is as if it had raised.

        Until it ends, the sequence refuses other calls.
        """
        with self._exclusive():
            request, self._is_streaming = self._generation(prompt, params, is_streamed=True), True
        try:
            yield from self._engine.stream(request)
        finally:
            self._engine.settle()  # it must first take a cancelled request's tokens out
            self._is_streaming = False

    def fork(self) -> "TokenSequence":
        """Return a copy. The two share the cache of their common tokens, and an edit of one never changes the other."""
        return TokenSequence(self._processor, self._adapters, self)

    def remove(self, start: int, stop: int | None = None) -> None:
        """Forget the tokens in a range. The others keep their positions."""
        self._edit(start, stop, lambda position: None)

    def shift(self, start: int, stop: int | None, delta: int) -> None:
        """Add to the positions in a range."""
        delta = required_int("delta", delta)
        self._edit(start, stop, lambda position: position + delta)

    def divide(self, start: int, stop: int | None, factor: int) -> None:
        """Divide the positions in a range, rounding down."""
        factor = required_int("factor", factor, 1)
        self._edit(start, stop, lambda position: position // factor)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a state file for `LLM.sequence(state=path)`. An older file stays whole until the new one is."""
        save = partial(state_file.save, self._runner, self._state, user_path(path), *self._origin())
        with self._exclusive():
            self._catch_up()
            self._on_engine(save)

    def close(self) -> None:
        """Free its part of the cache. Dropping the sequence does so too."""
        self._release()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sequence lives in its model's cache, and cannot be copied or pickled; use fork or save")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _is_open(self) -> bool:
        return self._release.alive

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        self._engine.require_usable()
        with self._lock:
            if not self._is_open:
                raise ValueError("the sequence is closed")
            if self._is_streaming:
                raise ValueError("a stream of this sequence is still open")
            yield

    def _on_engine(self, action: Callable[[], None]) -> None:
        def if_open() -> None:
            # Another thread may have closed it since, and then it is empty.
            if self._state.row is None:
                raise ValueError("the sequence is closed")
            action()

        self._engine.call(if_open)

    def _generation(self, prompt: Prompt, params: SamplingParams | None, *, is_streamed: bool = False) -> Generation:
        params = checked_params(params)
        if params.adapters and self._processor.context(params.adapters).adapters != self._context.adapters:
            raise ValueError("a sequence keeps the adapters that it was opened with; give them to LLM.sequence")
        params = replace(params, adapters=self._adapters)
        if isinstance(prompt, Chat) and len(self._state):
            prompt = self._rest_of(prompt, params)
        request = self._processor.generation(prompt, params, self._state, is_streamed=is_streamed)
        self._processor.catch_up(self._state, self._context, request.num_computed_tokens)
        return request

    def _rest_of(self, chat: Chat, params: SamplingParams) -> ChatTokens:
        """Cut the sequence to the start that it shares with a chat, and return the chat's other tokens."""
        state, whole = self._state, self._processor.prepared(chat, must_fit=not params.context_shift)
        assert isinstance(whole, ChatTokens)
        # The last token must run for its logits, and an encoder reads all of its input at once.
        limit = 0 if state.encoder_length else min(state.unedited_length, len(whole) - 1)
        kept = [*map(eq, state.tokens[:limit], whole), False].index(False)
        while next((token.index for token in whole[kept:] if isinstance(token, ImageToken)), 0):
            kept -= 1  # an image is encoded whole
        if kept < len(state):
            self._processor.generation(whole, params)  # so that a bad request raises before anything is lost
            self._on_engine(partial(self._runner.kv.truncate, state, kept))
        return ChatTokens(whole[kept:], chat, whole.text)

    def _catch_up(self) -> None:
        self._processor.catch_up(self._state, self._context, len(self._state))

    def _checked(self, tokens: Iterable[int]) -> list[int]:
        if not (checked := self._processor.checked_ids(tokens, self._runner.model.vocabulary)):
            raise ValueError("there are no tokens to append")
        return checked

    def _evaluate(self, given: list[int] | np.ndarray, key: BatchKey, all_logits: bool) -> np.ndarray:
        with self._exclusive():
            request = Evaluation(self._context, self._state, given, key, all_logits=flag("all_logits", all_logits))
            self._catch_up()
            result: np.ndarray = self._engine.run([request])[0]
            return result

    def _edit(self, start: int, stop: int | None, move: Callable[[int], int | None]) -> None:
        first = required_int("start", start, 0)
        end = np.inf if stop is None else required_int("stop", stop, first)

        state, kv = self._state, self._runner.kv

        def truncate() -> None:
            kv.require_rewind(state, length := bisect_left(state.positions, first))
            kv.truncate(state, length)

        def rearrange() -> None:
            self._runner.rearrange(state, [move(at) if first <= at < end else at for at in state.positions])

        with self._exclusive():
            if move(first) is None and all(last < end for last in state.positions[-1:]):  # which must be quick
                return self._on_engine(truncate)
            self._catch_up()
            self._on_engine(rearrange)

    def _origin(self) -> tuple[state_file.Origin, str]:
        return state_file.Origin.of(self._runner.model, self._context.adapters), self._engine.cache_identity()
