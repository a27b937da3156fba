"""The text behind `gpullm run`, which the user and the model extend in turn, and its prompt cache."""

import logging
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from operator import eq
from pathlib import Path

from gpullm.cli.timings import TimingTotals
from gpullm.engine import Chunk
from gpullm.errors import ContextOverflowError, ModelError
from gpullm.llm import LLM
from gpullm.progress import Progress
from gpullm.sampling import SamplingParams

logger = logging.getLogger(__name__)

FULL_CONTEXT_HINT = "use a larger -c, or --context-shift"


class Continuation:
    """A sequence, and the tokens that are still to run through it."""

    def __init__(
        self, llm: LLM, prompt: list[int] | None, params: SamplingParams, cache: Path | None, progress: Progress
    ) -> None:
        """Start from what `prompt` shares with the cache. Without a prompt, go on from the end of the cache."""
        self._llm, self._progress, self.totals = llm, progress, TimingTotals(llm)
        try:
            self._sequence = sequence = llm.sequence(state=cache, adapters=params.adapters)
        except (ModelError, ContextOverflowError) as error:
            raise type(error)(f"cannot use the prompt cache: {error}") from None
        if sequence.positions != list(range(len(sequence))):
            raise ModelError(f"cannot use the prompt cache: the positions in {cache} have been edited")
        prompt = sequence.tokens if prompt is None else prompt
        sequence.remove([*map(eq, sequence.tokens, prompt), False].index(False))
        self._pending = prompt[len(sequence) :]
        self.totals.add_cached(len(sequence))
        self._params = replace(params, n_keep=len(prompt)) if params.n_keep == -1 else params
        logger.debug("the prompt is %s, of which %d tokens are cached", prompt, len(sequence))

    def __len__(self) -> int:
        return len(self._sequence) + len(self._pending)

    @property
    def is_prefilled(self) -> bool:
        """Whether every token has run through the model."""
        return not self._pending

    @property
    def is_full(self) -> bool:
        """Whether the context has no room left and may not shift."""
        return len(self) >= self._llm.context_length and not self._params.context_shift

    def add(self, typed: str, *, before: str = "", after: str = "") -> None:
        """Append the user's text. Only `before` and `after` may hold control tokens."""
        is_plain = self._encode(typed) == self._encode(typed, parse_special=False)
        # In one piece if it can be, since a space at the end of a prefix belongs to the token of the next word.
        pieces = [(before + typed + after, True)] if is_plain else [(before, True), (typed, False), (after, True)]
        for text, parse_special in pieces:
            self.add_tokens(self._encode(text, parse_special=parse_special))

    def add_tokens(self, tokens: list[int]) -> None:
        """Queue tokens for the next prefill."""
        self._pending += tokens

    def prefill(self, *, leaving: int = 0) -> None:
        """Run the pending tokens a step at a time, to show progress, until at most `leaving` are left."""
        self._require_room()
        total = len(self._pending)
        try:
            while len(self._pending) > leaving:
                self._progress("Reading the prompt", total - len(self._pending), total)
                self.totals.add(
                    self._sequence.generate(
                        self._pending[: self._llm.batch_tokens], replace(self._params, max_tokens=0)
                    )
                )
                del self._pending[: self._llm.batch_tokens]
        finally:
            self._progress("Reading the prompt", total, total)

    def generate(self) -> Generator[Chunk, None, None]:
        """Yield the chunks of the model's next turn.

        A stream that is cut short leaves nothing in the sequence, so its tokens stay pending until it ends.
        """
        self.prefill(leaving=len(self) if self._llm.is_encoder_decoder else self._llm.batch_tokens)
        with closing(self._sequence.stream(self._pending, self._params)) as chunks:
            for chunk in chunks:
                self._pending = [] if chunk.finish_reason else self._pending + chunk.tokens
                if chunk.finish_reason:
                    self.totals.add(chunk)
                yield chunk

    def save(self, path: Path) -> None:
        """Prefill what is pending, if it fits, and write the sequence's state to `path`."""
        if self._pending and not self.is_full:
            self.prefill()
        try:
            self._sequence.save(path)
        except OSError as error:
            raise ModelError(f"cannot write {path}: {error.strerror or error}") from None
        logger.debug("saved %d tokens in %s", len(self._sequence), path)

    def _encode(self, text: str, *, parse_special: bool = True) -> list[int]:
        tokenizer = self._llm.tokenizer
        continues = any(map(tokenizer.token_bytes, (self._pending or self._sequence.tokens)[-1:]))
        return tokenizer.encode(text, add_special=False, parse_special=parse_special, continues=continues)

    def _require_room(self) -> None:
        if self.is_full:
            raise ContextOverflowError(
                f"the prompt has {len(self)} tokens, which leaves no room in the context of "
                f"{self._llm.context_length}; {FULL_CONTEXT_HINT}"
            )
