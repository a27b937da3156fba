"""Output processing: from sampled tokens to the text, the finish reason and the timings that a caller gets."""

import codecs
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpullm.chat import ReasoningBudget, ReplyParser
from gpullm.constraints import Constraint
from gpullm.engine.batch import StepStats
from gpullm.engine.results import Chunk, FinishReason, Timings, TokenLogprob, token_logprob
from gpullm.engine.schema_guard import SchemaGuard
from gpullm.errors import UnsupportedError
from gpullm.sampling import SamplingParams
from gpullm.tokenizers import Tokenizer

_SURROGATES = range(0xD800, 0xE000)


class Detokenizer:
    """Turns tokens' bytes into text. It holds back an unfinished character, and what may yet become a stop string.

    A control token adds nothing to the text, but a stop string may name one. Such a token passes through as a lone
    surrogate, which no decoded text holds.
    """

    def __init__(self, stops: Sequence[str], control_tokens: Mapping[str, int]) -> None:
        joined, spelled = "\0".join(stops), list(stops)
        named = sorted((text for text in control_tokens if text in joined), key=len, reverse=True) if stops else []
        self._symbols: dict[int, str] = {}
        for text, code in zip(named, _SURROGATES, strict=False):
            self._symbols[control_tokens[text]] = chr(code)
            spelled = [stop.replace(text, chr(code)) for stop in spelled]
        self._stops = dict(zip([*stops, *spelled], [*stops, *stops], strict=True))  # from each form to the caller's
        self._hidden = dict.fromkeys(_SURROGATES[: len(named)])
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stop_string: str | None = None

    @property
    def has_stopped(self) -> bool:
        """Whether it has found a stop string."""
        return self.stop_string is not None

    def add(self, data: bytes, token: int | None = None, *, is_last: bool = False) -> str:
        """Take the bytes that a token adds, and return the text that is safe to show."""
        text = (
            self._held + self._decoder.decode(data, is_last) + ("" if token is None else self._symbols.get(token, ""))
        )
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            at, stop = min(found)  # of two at one place, the shorter
            self.stop_string = self._stops[stop]
            return text[:at].translate(self._hidden)
        safe = len(text) if is_last else next(at for at in range(len(text) + 1) if self._may_start_stop(text[at:]))
        self._held = text[safe:]
        return text[:safe].translate(self._hidden)

    def _may_start_stop(self, ending: str) -> bool:
        return not ending or any(stop.startswith(ending) for stop in self._stops)


class OutputProcessor:
    """Collects what a request has generated, and decides when it has finished."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        params: SamplingParams,
        limit: int,
        constraint: Constraint | None,
        *,
        continues: bool = True,
        reply: ReplyParser | None = None,
        budget: ReasoningBudget | None = None,
    ) -> None:
        """Start an empty output.

        A text that continues none has no space before its first word, unless its constraint has matched one.
        Of a chat's `reply`, only the answer is the text, and so only that is searched for `stop`. A `budget`
        feeds that same parser, or for a plain prompt one of its own.
        """
        if params.stop and not tokenizer.has_text:
            raise UnsupportedError("this model has no tokenizer, so it writes no text in which to find `stop`")
        self._unwanted_start = b"" if continues or constraint else b" "
        self._tokenizer, self._limit, self._constraint, self._reply = tokenizer, limit, constraint, reply
        self._detokenizer, self._alternatives = Detokenizer(params.stop, tokenizer.control_tokens), params.logprobs
        self._budget = budget
        self._has_schema = params.json_schema is not None
        is_guarded = constraint and (constraint.check or (reply and reply.checks))
        self.guard = SchemaGuard(constraint, reply) if constraint and is_guarded else None
        self.count = 0
        self.finish_reason: FinishReason | None = None if limit else "length"
        self._texts: list[str] = []
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprob] = []

    @property
    def tokens_left(self) -> int:
        """How many more tokens may be generated."""
        return self._limit - self.count

    @property
    def stop_string(self) -> str | None:
        """The stop string that has ended the text, if one has."""
        return self._detokenizer.stop_string

    @property
    def reasoning_tokens(self) -> int:
        """How many of the tokens were reasoning."""
        return self._budget.used if self._budget else 0

    @property
    def forced_tokens(self) -> list[int]:
        """The tokens of which the likeliest must come next, to close the reasoning. It is usually empty."""
        tokens = self._budget.next_tokens if self._budget else []
        if not (tokens and self._constraint):
            return tokens
        allowed = self._constraint.allowed()
        return [token for token in tokens if allowed[token]]

    @property
    def flushed(self) -> int:
        """How many tokens it has given out."""
        return self.count - len(self._tokens)

    def add(self, token: int) -> None:
        """Take the next token, which the constraint has accepted already."""
        self.count += 1
        is_end_token = token in self._tokenizer.end_tokens
        has_ended = is_end_token or bool(self._constraint and self._constraint.is_finished)
        data = b"" if is_end_token else self._tokenizer.token_bytes(token)
        if data:
            data, self._unwanted_start = data.removeprefix(self._unwanted_start), b""
        piece, is_last = data, has_ended or not self.tokens_left
        if reader := self._budget or self._reply:
            reader.add(token, data, is_last=is_last)
        if self._reply:
            data = self._reply.parts.answer.flush().encode()
        self._texts.append(self._detokenizer.add(data, token, is_last=is_last))
        self._tokens.append(token)
        if self.guard:
            self.guard.add(piece, data)
        if self._has_schema and data and self._detokenizer.has_stopped:  # which has cut the value short
            self.finish_reason = "length"
        elif has_ended or self._detokenizer.has_stopped:
            self.finish_reason = "tool_calls" if self._reply and self._reply.parts.call_count else "stop"
        elif not self.tokens_left:
            self.finish_reason = "length"

    def add_logprob(self, token: int, logprob: float, best_tokens: list[int], best_logprobs: list[float]) -> None:
        """Record a token's log-probability, with as many alternatives as were asked for."""
        best = best_tokens[: self._alternatives], best_logprobs
        self._logprobs.append(token_logprob(self._tokenizer.token_bytes, token, logprob, *best))

    def keep_logprobs(self, earlier: "OutputProcessor") -> None:
        """Take the log-probabilities of its tokens from an earlier attempt, which began with the same ones."""
        self._logprobs = earlier._logprobs[: len(self._tokens)]

    def flush(self) -> Chunk:
        """Return what is new since the last call."""
        logprobs = None if self._alternatives is None else self._logprobs
        chunk = Chunk(text="".join(self._texts), tokens=self._tokens, logprobs=logprobs)
        self._texts, self._tokens, self._logprobs = [], [], []
        if self._reply is None:
            return chunk
        return replace(chunk, reasoning=self._reply.parts.reasoning.flush(), tool_calls=self._reply.parts.flush_calls())


class Stopwatch:
    """Adds up where one request's time goes."""

    def __init__(self, load_seconds: float, memory: Mapping[str, int]) -> None:
        self._load_seconds, self._memory = load_seconds, memory
        self.seconds = dict.fromkeys(("waiting", "planning", "prompt", "drafting", "decode", "sampling"), 0.0)
        self._steps = self._reused = self._expert_hits = self._expert_misses = 0
        self._last: StepStats | None = None
        self.start()

    def start(self) -> None:
        self._started = self._last_seen = time.perf_counter()

    def add(self, stats: StepStats, phase: str) -> None:
        """Count a step. The time between two steps in a row was no wait, and stays unaccounted for."""
        if self._last and not self._last.is_over:
            self.seconds[phase] += max(0, stats.started - self._last_seen)
        elif not self._last or stats.number - 1 != self._last.number:
            self.seconds["waiting"] += max(0, stats.started - self._last_seen)
        self.seconds["planning"] += stats.planning
        self.seconds["drafting"] += stats.drafting
        self.seconds[phase] += stats.running
        self._steps, self._reused = self._steps + 1, self._reused + (not stats.planning)
        self._expert_hits += stats.expert_hits
        self._expert_misses += stats.expert_misses
        self._last, self._last_seen = stats, time.perf_counter()

    def add_encoding(self, seconds: float) -> None:
        """Count the vision encoder's work between two steps, which is a part of the prompt's time and no wait."""
        self.seconds["prompt"] += seconds
        self._last_seen += seconds

    def read(self) -> Timings:
        total = time.perf_counter() - self._started
        return Timings(
            load=self._load_seconds,
            total=total,
            **self.seconds,
            unaccounted=total - sum(self.seconds.values()),
            steps=self._steps,
            graphs_reused=self._reused,
            memory=dict(self._memory),
            expert_hits=self._expert_hits,
            expert_misses=self._expert_misses,
        )
