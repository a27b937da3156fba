"""What a request has said so far, and whether it is over."""

from dataclasses import replace

from gpullm.chat import Reply
from gpullm.constraints import Constraint
from gpullm.engine.results import Chunk, FinishReason, TokenLogprob, token_logprob
from gpullm.engine.text import TextStream
from gpullm.errors import UnsupportedError
from gpullm.sampling import SamplingParams
from gpullm.tokenizers import Tokenizer


class Transcript:
    def __init__(
        self,
        tokenizer: Tokenizer,
        params: SamplingParams,
        limit: int,
        constraint: Constraint | None,
        *,
        continues: bool = True,
        reply: Reply | None = None,
    ) -> None:
        """A text that continues none has no space before its first word, unless its constraint has matched one.

        Of a chat's `reply`, only the answer is the text, and so only that is searched for `stop`.
        """
        if params.stop and not tokenizer.has_text:
            raise UnsupportedError("this model has no tokenizer, so it writes no text in which to find `stop`")
        self._unwanted_start = b"" if continues or constraint else b" "
        self._tokenizer, self._limit, self._constraint, self._reply = tokenizer, limit, constraint, reply
        self._stream, self._alternatives = TextStream(params.stop, tokenizer.control_tokens), params.logprobs
        self.count = 0
        self.finish_reason: FinishReason | None = None if limit else "length"
        self._texts: list[str] = []
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprob] = []

    @property
    def tokens_left(self) -> int:
        return self._limit - self.count

    def add(self, token: int) -> None:
        """The constraint has accepted it already."""
        self.count += 1
        is_end_token = token in self._tokenizer.end_tokens
        has_ended = is_end_token or bool(self._constraint and self._constraint.is_finished)
        data = b"" if is_end_token else self._tokenizer.token_bytes(token)
        if data:
            data, self._unwanted_start = data.removeprefix(self._unwanted_start), b""
        is_last = has_ended or not self.tokens_left
        if self._reply:
            self._reply.add(token, data, is_last=is_last)
            data = self._reply.parts.answer.flush().encode()
        self._texts.append(self._stream.add(data, token, is_last=is_last))
        self._tokens.append(token)
        if has_ended or self._stream.has_stopped:
            self.finish_reason = "tool_calls" if self._reply and self._reply.parts.call_count else "stop"
        elif not self.tokens_left:
            self.finish_reason = "length"

    def add_logprob(self, token: int, logprob: float, best_tokens: list[int], best_logprobs: list[float]) -> None:
        best = best_tokens[: self._alternatives], best_logprobs
        self._logprobs.append(token_logprob(self._tokenizer.token_bytes, token, logprob, *best))

    def flush(self) -> Chunk:
        """What is new since the last call."""
        logprobs = None if self._alternatives is None else self._logprobs
        chunk = Chunk(text="".join(self._texts), tokens=self._tokens, logprobs=logprobs)
        self._texts, self._tokens, self._logprobs = [], [], []
        if self._reply is None:
            return chunk
        return replace(chunk, reasoning=self._reply.parts.reasoning.flush(), tool_calls=self._reply.parts.flush_calls())
