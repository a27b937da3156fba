"""The model as all three APIs use it. Whatever takes time here runs in a thread, off the event loop."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from fastapi import Depends, Request

from gpullm.engine import Chunk, Completion
from gpullm.engine.processor import Prompt, refuse_huge
from gpullm.errors import ContextOverflowError, ModelError
from gpullm.files import Metadata
from gpullm.llm import LLM
from gpullm.sampling import SamplingParams
from gpullm.sampling.settings import file_settings, request_settings
from gpullm.sampling.stages import enabled_samplers, sampler_names
from gpullm.server import limits
from gpullm.server.bodies import CONSTRAINTS
from gpullm.server.errors import ApiError, field_error
from gpullm.server.limits import AdmissionLimit
from gpullm.server.metrics import Metrics

Task = tuple[Prompt, SamplingParams]
Output = Chunk | Completion


class Service:
    """Serves a model under one or more names. `defaults` supplies what a request leaves unset."""

    admission: AdmissionLimit  # from its web server

    def __init__(self, llm: LLM, names: Sequence[str], defaults: SamplingParams | None = None) -> None:
        self.llm, self.names, self.defaults = llm, names, defaults or SamplingParams()
        self.name, self.started, self.metrics = names[0], int(time.time()), Metrics(llm)
        self._file_settings = file_settings(Metadata(llm.metadata))

    def resolve_name(self, name: str) -> str:
        """Return the model name to answer under, or raise a 404. Nothing is ever opened or loaded for a name."""
        if name and name not in self.names and name.removesuffix(":latest") not in self.names:
            message = f"the model {name!r} is not served here; use {self.name!r}, or add the name with --alias"
            raise ApiError(404, message, code="model_not_found", field="model")
        return name or self.name

    def params(self, given: Mapping[str, Any]) -> SamplingParams:
        """Return the server's defaults overridden by a request's fields.

        A request's constraint replaces the default one, and its `samplers` unsets the defaults of those it leaves out.
        """
        values: dict[str, Any] = dict(vars(self.defaults))
        if constraints := CONSTRAINTS & given.keys():
            values |= dict.fromkeys(CONSTRAINTS)
        for name in constraints:
            require_constraint_size(name, given[name])
        if (samplers := sampler_names("samplers", given.get("samplers"))) is not None:
            while left_out := [key for name, key in enabled_samplers(values).items() if name not in samplers]:
                values |= dict.fromkeys(left_out)
        return SamplingParams(**{**values, **given})

    def settings(self, params: SamplingParams) -> dict[str, Any]:
        """Return the resolved value of each sampler parameter."""
        return vars(request_settings(params, self._file_settings))

    def refuse_huge(self, text: str) -> None:
        """Refuse a text that is far too long for the context, before a route tokenizes it."""
        refuse_huge(text, self.llm.tokenizer, self.llm.context_length)

    def tokenize(self, prompt: Prompt) -> list[int]:
        """Return a prompt's tokens, refusing one that is far too long before it is tokenized."""
        return self.llm.tokenize(prompt, bounded=True)

    async def generate(self, tasks: Sequence[Task]) -> list[Completion]:
        """Run the tasks as one batch, within the admission limit."""
        with self.admission.admit(len(tasks), held=1), _attribute_to_logit_bias(tasks):
            completions = await self.llm.agenerate_batch(*zip(*tasks, strict=True))
        for completion in completions:
            self._count(completion)
        return completions

    async def stream(self, tasks: Sequence[Task]) -> AsyncGenerator[tuple[int, Chunk], None]:
        """Yield each chunk with the index of its task. All tasks are checked before any runs."""
        with self.admission.admit(len(tasks), held=1):
            streams = await asyncio.to_thread(lambda: [self.llm.astream(*task) for task in tasks])
            with _attribute_to_logit_bias(tasks):
                async with aclosing(_merged(streams)) as chunks:
                    async for number, chunk in chunks:
                        self._count(chunk)
                        yield number, chunk

    async def embed(
        self,
        texts: Sequence[str],
        dimensions: int | None,
        *,
        normalize: bool = True,
        context: int | None = None,
        truncate: bool = False,
    ) -> tuple[np.ndarray, int]:
        """Return the embeddings, and their total number of tokens. `context` may be less than the model's."""
        require_count("input", len(texts), limits.MAX_TEXTS, "texts")
        maximum = min(context or self.llm.context_length, self.llm.context_length)
        inputs = await asyncio.to_thread(
            lambda: [self._encode_within(*each, maximum, truncate) for each in enumerate(texts)]
        )
        vectors = await self.llm.aembed(inputs, normalize=normalize)
        if dimensions is not None:
            if not 1 <= dimensions <= vectors.shape[1]:
                raise field_error("dimensions", f"dimensions must be from 1 to {vectors.shape[1]}, not {dimensions}")
            vectors = vectors[:, :dimensions]
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-30))
        return vectors, sum(map(len, inputs))

    def token_text(self, token: int) -> str:
        """Return a token's text for log-probabilities.

        Part of a character is spelled as OpenAI does, so that no two tokens are alike.
        """
        data = self.llm.tokenizer.token_bytes(token, special=True)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _encode_within(self, number: int, text: str, context: int, truncate: bool) -> list[int]:
        if not truncate:
            self.refuse_huge(text)
        if len(tokens := self.llm.tokenizer.encode(text)) <= context:
            return tokens
        if not truncate:
            raise ContextOverflowError(f"text {number} has {len(tokens)} tokens, and the context is {context}")
        # What closes every text stays, as the model may pool by it.
        frame = self.llm.tokenizer.encode("")
        closing = frame[frame[:1] == tokens[:1] :]
        return tokens[: max(context - len(closing), 0)] + closing

    def _count(self, output: Output) -> None:
        self.metrics.generated.inc(len(output.tokens))
        if output.usage and output.timings:
            self.metrics.add_completion(output.usage, output.timings)


async def _service(request: Request) -> Service:  # FastAPI would give a plain function a thread
    service: Service = request.app.state.service
    return service


ServiceDependency = Annotated[Service, Depends(_service)]


def expand_tasks(prompts: Sequence[Prompt], params: SamplingParams, count: int, field: str) -> list[Task]:
    """Return `count` tasks for each prompt. With a seed, each takes the next one, or their texts would be the same."""
    require_count(field, count, limits.MAX_COMPLETIONS, "completions")
    require_count("prompt", len(prompts) * count, limits.MAX_COMPLETIONS, "completions")
    if params.seed is None or params.seed == -1:
        return [(prompt, params) for prompt in prompts for _ in range(count)]
    seeded = [params, *(replace(params, seed=params.seed + offset) for offset in range(1, count))]
    return [(prompt, each) for prompt in prompts for each in seeded]


def require_count(field: str, count: int, maximum: int, things: str) -> None:
    """Raise a 400 unless `count` is from 1 to `maximum`."""
    if not 1 <= count <= maximum:
        raise field_error(field, f"{field} must come to between 1 and {maximum} {things}, not {count}")


def require_constraint_size(field: str, source: object) -> None:
    """Refuse an oversized constraint. Compiling takes time in proportion, and other requests' constraints wait."""
    size = len(source if isinstance(source, str) else json.dumps(source, ensure_ascii=False, separators=(",", ":")))
    if size > limits.MAX_CONSTRAINT_CHARACTERS:
        raise field_error(
            field, f"{field} has {size:,} characters, and the limit is {limits.MAX_CONSTRAINT_CHARACTERS:,}"
        )


@contextmanager
def _attribute_to_logit_bias(tasks: Sequence[Task]) -> Iterator[None]:
    """Report a failure to sample as the request's fault if it has a `logit_bias`.

    A device that finds no token cannot tell damaged weights from a request that has banned every token.
    """
    try:
        yield
    except ModelError as error:
        if tasks[0][1].logit_bias:
            raise field_error("logit_bias", f"logit_bias may have banned every token: {error}") from None
        raise


async def _merged(streams: Sequence[AsyncGenerator[Chunk, None]]) -> AsyncGenerator[tuple[int, Chunk], None]:
    """Yield the chunks of all streams as they come. If the reader falls too far behind, the streams are cancelled."""
    arrivals: asyncio.Queue[tuple[int, Chunk] | Exception] = asyncio.Queue()
    backlog = 0

    async def forward(number: int, stream: AsyncGenerator[Chunk, None]) -> None:
        nonlocal backlog
        try:
            async with aclosing(stream):
                async for chunk in stream:
                    if (backlog := backlog + _size(chunk)) > limits.MAX_BACKLOG:
                        raise ApiError(
                            408, f"the client has left {limits.MAX_BACKLOG:,} tokens and log-probabilities unread"
                        )
                    arrivals.put_nowait((number, chunk))
        except Exception as error:
            arrivals.put_nowait(error)

    forwarders = [asyncio.create_task(forward(number, stream)) for number, stream in enumerate(streams)]
    try:
        unfinished = len(streams)
        while unfinished:
            if isinstance(arrival := await arrivals.get(), Exception):
                raise arrival
            backlog -= _size(arrival[1])
            unfinished -= arrival[1].finish_reason is not None
            yield arrival
    finally:
        for forwarder in forwarders:
            forwarder.cancel()


def _size(chunk: Chunk) -> int:
    return len(chunk.tokens) + sum(1 + len(record.alternatives) for record in chunk.logprobs or ())
