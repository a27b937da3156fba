"""The drafters of speculative decoding, which guess a request's next tokens. A wrong guess costs only time."""

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from gpullm.engine.batch import BatchItem, BatchKey
from gpullm.engine.model_runner import ModelRunner
from gpullm.engine.request import Request
from gpullm.errors import ModelError, UnsupportedError
from gpullm.kv_cache import ScheduledChunk, SequenceState
from gpullm.models import Model

_MATCH_LENGTHS = (6, 4, 3, 2)
_MAX_EXTRA_TOKENS = 512  # the models of one family pad their vocabulary to different sizes


class Drafter(Protocol):
    """A source of draft tokens."""

    def may_draft(self, requests: Collection[Request]) -> bool:
        """Return whether it may have drafts for the next step of these, which then cannot be launched ahead."""

    def propose(self, wanted: Mapping[Request, int], sequences: int) -> dict[Request, list[int]]:
        """Return up to so many tokens to follow each request's, for a step that has so many sequences in all.

        Between two calls, a request's tokens only grow.
        """

    def forget(self, request: Request) -> None:
        """Free what it keeps for a request that has stopped running."""


class PromptLookup:
    """An n-gram drafter: where the latest tokens have occurred before, it guesses what followed them then."""

    def __init__(self) -> None:
        self._texts: dict[Request, str] = {}  # a character for each token, since Python searches strings quickly

    def may_draft(self, requests: Collection[Request]) -> bool:
        return True

    def propose(self, wanted: Mapping[Request, int], sequences: int) -> dict[Request, list[int]]:
        return {request: self._guess(request, min(count, request.drafts.length)) for request, count in wanted.items()}

    def forget(self, request: Request) -> None:
        self._texts.pop(request, None)

    def _guess(self, request: Request, count: int) -> list[int]:
        text, tokens = self._texts.get(request, ""), request.text_tokens
        text = self._texts[request] = text + "".join(chr(token % sys.maxunicode) for token in tokens[len(text) :])
        for length in _MATCH_LENGTHS:
            if (found := text.rfind(text[-length:], 0, -1)) >= 0:
                # What follows the match may reach the end, and then it is a cycle.
                return (tokens[found + length : found + length + count] * count)[:count]
        return []


class DraftModel:
    """A drafter that guesses what a smaller model would say greedily. It drafts for all requests in the same steps."""

    def __init__(self, runner: ModelRunner, vocabulary: int) -> None:
        """Wrap a draft model's runner. `vocabulary` is the size of the main model's."""
        self._runner, self._kv, self._vocabulary = runner, runner.kv, min(vocabulary, runner.model.vocabulary)
        self._key = BatchKey(is_long=runner.kv.context_length > runner.model.short_positions)
        self._sequences: dict[Request, SequenceState] = {}
        self._known: dict[Request, int] = {}  # how many of a sequence's first tokens are the request's, and no guesses

    def may_draft(self, requests: Collection[Request]) -> bool:
        return True

    def propose(self, wanted: Mapping[Request, int], sequences: int) -> dict[Request, list[int]]:
        wanted = {request: min(count, request.drafts.length) for request, count in wanted.items()}
        drafts: dict[Request, list[int]] = {request: [] for request in wanted}
        try:
            chunks = self._catch_up(wanted)
            while chunks:
                guesses, chunks = self._guess(chunks), {}
                for request, token in guesses.items():
                    if token < self._vocabulary:
                        drafts[request].append(token)
                        if len(drafts[request]) < wanted[request] and (chunk := self._extend(request, [token], 1)):
                            chunks[request] = chunk
        except BaseException:
            for request in wanted.keys() & self._sequences.keys():
                self._kv.retract(self._sequences[request], 0)
                self.forget(request)
            raise
        return drafts

    def forget(self, request: Request) -> None:
        if request in self._sequences:
            self._kv.close(self._sequences.pop(request))
            del self._known[request]

    def _catch_up(self, wanted: Mapping[Request, int]) -> dict[Request, ScheduledChunk]:
        """Return one step's worth of the tokens that it lacks. A request gets no drafts until it has them all."""
        kv, chunks, budget = self._kv, {}, self._runner.batch_tokens
        for request in sorted(wanted, key=lambda one: len(one.text_tokens) - self._known.get(one, 0)):
            tokens = request.text_tokens
            if request not in self._sequences:
                self._sequences[request] = SequenceState()
                kv.open(self._sequences[request], scope=None if request.is_private else ())
                kv.reuse_prefix(self._sequences[request], tokens[:-1])
                if not self._runner.is_batch_invariant and len(wanted) == 1:
                    self._prefill(request)
                self._known[request] = len(self._sequences[request])
            sequence, known = self._sequences[request], self._known[request]
            while known < min(len(sequence), len(tokens) - 1) and sequence.tokens[known] == tokens[known]:
                known += 1
            known = kv.resumable(sequence, min(known, len(tokens) - 1))
            kv.truncate(sequence, known)
            sequence.checkpoints = {len(tokens)}  # where its guesses start
            missing = tokens[known : known + budget]
            if missing and (chunk := self._extend(request, missing, int(known + len(missing) == len(tokens)))):
                chunks[request], budget = chunk, budget - len(missing)
                kv.cache_prefix(sequence)
            self._known[request] = len(sequence)
        return chunks

    def _prefill(self, request: Request) -> None:
        """Compute at once what the same request would find in the prefix cache, so that both get the same drafts."""
        sequence, prefix = self._sequences[request], request.text_tokens[:-1]
        sequence.reuse_checkpoints.add(len(prefix))
        while missing := prefix[len(sequence) :][: self._runner.batch_tokens]:
            if not (chunk := self._extend(request, missing, 0)):
                return
            self._guess({request: chunk})

    def _extend(self, request: Request, tokens: Sequence[int], outputs: int) -> ScheduledChunk | None:
        """Add tokens to a request's sequence, unless they are beyond the draft model's cache, context or vocabulary."""
        kv, sequence = self._kv, self._sequences[request]
        if len(tokens) > min(kv.room, kv.context_length - len(sequence)) or max(tokens) >= self._vocabulary:
            return None
        kv.extend(sequence, tokens)
        return ScheduledChunk(sequence, len(tokens), outputs)

    def _guess(self, chunks: Mapping[Request, ScheduledChunk]) -> dict[Request, int]:
        outputs = self._runner.run(self._key, list(map(BatchItem, chunks.values())))  # which sample greedily
        return {one: int(outputs[chunk.sequence].samples[0, 0]) for one, chunk in chunks.items() if chunk.outputs}


def check_draft(model: Model, smaller: Model) -> None:
    """Raise unless one model can draft for another. A few tokens may differ, as they do within some families."""
    for one in (model, smaller):
        if not one.is_causal or one.start_token is not None:
            raise UnsupportedError(f"a draft model is for two decoders, and {one.architecture} has an encoder")
    main, draft = model.metadata.token_texts(), smaller.metadata.token_texts()
    differing = abs(len(main) - len(draft)) + sum(one != other for one, other in zip(main, draft, strict=False))
    if differing > min(_MAX_EXTRA_TOKENS, len(main) // 8):
        raise ModelError(f"the draft model has another vocabulary: {differing:,} of its tokens differ")
