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

from gpullm.chat import Replies
from gpullm.engine import Chunk, Completion
from gpullm.engine.lengths import refuse_huge
from gpullm.engine.requests import Prompt
from gpullm.errors import ContextOverflowError, ModelError
from gpullm.files import Metadata
from gpullm.llm import LLM
from gpullm.sampling import SamplingParams
from gpullm.sampling.settings import file_settings, request_settings
from gpullm.sampling.stages import enabled_samplers, sampler_names
from gpullm.server import limits
from gpullm.server.bodies import CONSTRAINTS
from gpullm.server.failures import Failure, mistake
from gpullm.server.metrics import Metrics
from gpullm.server.places import Places

Task = tuple[Prompt, SamplingParams]
Piece = Chunk | Completion


class Service:
    """Serves a model under some names. `defaults` has what a request leaves unset."""

    places: Places  # from its web server

    def __init__(self, llm: LLM, names: Sequence[str], defaults: SamplingParams | None = None) -> None:
        self.llm, self.names, self.defaults = llm, names, defaults or SamplingParams()
        self.name, self.started, self.metrics = names[0], int(time.time()), Metrics(llm)
        self._file_settings = file_settings(Metadata(llm.metadata))

    def named(self, name: str) -> str:
        """The name to answer under. It is only ever compared: nothing is opened or loaded for it."""
        if name and name not in self.names and name.removesuffix(":latest") not in self.names:
            message = f"the model {name!r} is not served here; use {self.name!r}, or add the name with --alias"
            raise Failure(404, message, code="model_not_found", field="model")
        return name or self.name

    def params(self, given: Mapping[str, Any]) -> SamplingParams:
        """A request's own constraint replaces the default one, and its own `samplers` all that it leaves out."""
        values: dict[str, Any] = dict(vars(self.defaults))
        if constraints := CONSTRAINTS & given.keys():
            values |= dict.fromkeys(CONSTRAINTS)
        for name in constraints:
            require_affordable(name, given[name])
        if (samplers := sampler_names("samplers", given.get("samplers"))) is not None:
            while left_out := [key for name, key in enabled_samplers(values).items() if name not in samplers]:
                values |= dict.fromkeys(left_out)
        return SamplingParams(**{**values, **given})

    def replies(self) -> list[Replies]:
        """Return how the model writes under each of its templates. The first use of one renders that template."""
        return list(self.llm._requests.replies.values())

    def settings(self, params: SamplingParams) -> dict[str, Any]:
        """The value that each sampler's parameter has in the end."""
        return vars(request_settings(params, self._file_settings))

    def refuse_huge(self, text: str) -> None:
        """Before a route tokenizes a text for itself."""
        refuse_huge(text, self.llm.tokenizer, self.llm.context_length)

    def tokenize(self, prompt: Prompt) -> list[int]:
        return self.llm._requests.bounded_tokens(prompt)

    async def generate(self, tasks: Sequence[Task]) -> list[Completion]:
        with self.places.holding(len(tasks), held=1), _blaming_biases(tasks):
            completions = await self.llm.agenerate_batch(*zip(*tasks, strict=True))
        for completion in completions:
            self._count(completion)
        return completions

    async def stream(self, tasks: Sequence[Task]) -> AsyncGenerator[tuple[int, Chunk], None]:
        """Each chunk with the number of its task. All tasks are checked before any runs."""
        with self.places.holding(len(tasks), held=1):
            streams = await asyncio.to_thread(lambda: [self.llm.astream(*task) for task in tasks])
            with _blaming_biases(tasks):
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
        """The vectors, and how many tokens they stand for. `context` may be less than the model's."""
        require_count("input", len(texts), limits.TEXTS, "texts")
        most = min(context or self.llm.context_length, self.llm.context_length)
        inputs = await asyncio.to_thread(lambda: [self._fitted(*each, most, truncate) for each in enumerate(texts)])
        vectors = await self.llm.aembed(inputs, normalize=normalize)
        if dimensions is not None:
            if not 1 <= dimensions <= vectors.shape[1]:
                raise mistake("dimensions", f"dimensions must be from 1 to {vectors.shape[1]}, not {dimensions}")
            vectors = vectors[:, :dimensions]
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-30))
        return vectors, sum(map(len, inputs))

    def token_text(self, token: int) -> str:
        """As log-probabilities name it. A part of a character is spelled as OpenAI does, so that no two are alike."""
        data = self.llm.tokenizer.token_bytes(token, special=True)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _fitted(self, number: int, text: str, context: int, truncate: bool) -> list[int]:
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

    def _count(self, piece: Piece) -> None:
        self.metrics.generated.inc(len(piece.tokens))
        if piece.usage and piece.timings:
            self.metrics.add_completion(piece.usage, piece.timings)


async def _service(request: Request) -> Service:  # FastAPI would give a plain function a thread
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]


def choices(prompts: Sequence[Prompt], params: SamplingParams, count: int, field: str) -> list[Task]:
    """So many tasks for each prompt. With a seed, each has the next one, or they would all say the same."""
    require_count(field, count, limits.COMPLETIONS, "completions")
    require_count("prompt", len(prompts) * count, limits.COMPLETIONS, "completions")
    if params.seed is None or params.seed == -1:
        return [(prompt, params) for prompt in prompts for _ in range(count)]
    seeded = [params, *(replace(params, seed=params.seed + offset) for offset in range(1, count))]
    return [(prompt, each) for prompt in prompts for each in seeded]


def require_count(field: str, count: int, most: int, things: str) -> None:
    if not 1 <= count <= most:
        raise mistake(field, f"{field} must come to between 1 and {most} {things}, not {count}")


def require_affordable(field: str, source: object) -> None:
    """Compiling takes time in proportion, and other requests' constraints wait for it."""
    size = len(source if isinstance(source, str) else json.dumps(source, ensure_ascii=False, separators=(",", ":")))
    if size > limits.CONSTRAINT_CHARACTERS:
        raise mistake(field, f"{field} has {size:,} characters, and the limit is {limits.CONSTRAINT_CHARACTERS:,}")


@contextmanager
def _blaming_biases(tasks: Sequence[Task]) -> Iterator[None]:
    """A device that finds no token to pick cannot tell damaged weights from a request that has banned them all."""
    try:
        yield
    except ModelError as error:
        if tasks[0][1].logit_bias:
            raise mistake("logit_bias", f"logit_bias may have banned every token: {error}") from None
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
                    if (backlog := backlog + _size(chunk)) > limits.BACKLOG:
                        raise Failure(
                            408, f"the client has left {limits.BACKLOG:,} tokens and log-probabilities unread"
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
