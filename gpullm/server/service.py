"""A loaded model as every API uses it. Whatever takes time here runs in a thread, off the event loop."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from gpullm.chat import Chat
from gpullm.engine import Chunk, Completion
from gpullm.engine.image_prompts import ImageText
from gpullm.engine.processor import Prompt, refuse_huge
from gpullm.errors import ContextOverflowError, ModelError
from gpullm.files import Metadata
from gpullm.images import InputImage
from gpullm.kv_cache.images import ImageToken, has_images
from gpullm.llm import LLM
from gpullm.models import Adapter
from gpullm.sampling import SamplingParams
from gpullm.sampling.settings import file_settings, request_settings
from gpullm.sampling.stages import enabled_samplers, sampler_names
from gpullm.server import limits
from gpullm.server.bodies import CONSTRAINTS
from gpullm.server.errors import ApiError, PromptTooLong, field_error
from gpullm.server.limits import AdmissionLimit
from gpullm.server.metrics import Metrics
from gpullm.server.overflow import fitted
from gpullm.server.request import Defaults, GenerationRequest
from gpullm.tokenizers.tokenizer import truncated

Task = tuple[Prompt, SamplingParams]
Output = Chunk | Completion

_INT16_RANGE = 32760


class Service:
    """Serves one loaded model. `defaults` supplies what a request leaves unset."""

    def __init__(self, llm: LLM, name: str, defaults: Defaults, metrics: Metrics, admission: AdmissionLimit) -> None:
        self.llm, self.name, self.defaults, self._metrics, self._admission = llm, name, defaults, metrics, admission
        self._file_settings = file_settings(Metadata(llm.metadata), llm.preset.sampler_defaults())
        self._has_projector, self._loading_projector = False, asyncio.Lock()

    def tasks(self, request: GenerationRequest) -> list[Task]:
        """Return a task for each choice of each prompt. This may tokenize, so call it in a thread."""
        require_count(request.choices_field, request.choices, limits.MAX_COMPLETIONS, "completions")
        require_count("prompt", len(request.prompts) * request.choices, limits.MAX_COMPLETIONS, "completions")
        params, tasks = self.llm.preset.under_params(self.params(request.sampling)), list[Task]()
        params = replace(params, adapters=self.adapters(request.lora))
        if params.max_tokens is None and "max_tokens" not in request.sampling:
            params = replace(params, max_tokens=request.default_max_tokens)
        for prompt in (self.chat(one) if isinstance(one, Chat) else one for one in request.prompts):
            own = params
            if request.overflow:
                prompt, own = fitted(self.llm, prompt, params, request.overflow)
            elif params.context_shift and has_images(self.fitting(self.tokenize(prompt))):
                # Only a reply may shift the context, and only if it cannot cut an image.
                own = replace(params, context_shift=False, n_keep=None)
            seeds = () if own.seed is None or own.seed < 0 else range(own.seed + 1, own.seed + request.choices)
            choices = [own, *(replace(own, seed=seed) for seed in seeds)] if seeds else [own] * request.choices
            tasks += [(prompt, each) for each in choices]
        return tasks

    def chat(self, chat: Chat) -> Chat:
        """Return a chat as it will run, with the server's defaults. Its tools are checked for size."""
        require_constraint_size("tools", chat.tools)
        usual, variables = self.defaults.reasoning, self.defaults.template_variables
        # A request that only switches reasoning on gets the server's effort.
        reasoning = usual if chat.reasoning is None or (chat.reasoning is True and usual) else chat.reasoning
        if reasoning == chat.reasoning and not variables:
            return chat
        return replace(chat, reasoning=reasoning, template_variables={**variables, **(chat.template_variables or {})})

    async def count_tokens(self, chat: Callable[[], Chat]) -> int:
        """Return the length of a chat's prompt, which may exceed the context. A thread builds and renders it."""
        return await asyncio.to_thread(lambda: len(self.llm.tokenize(self.chat(chat()))))

    def lora_scales(self, chosen: Mapping[int, float] | None) -> list[float]:
        """Return the scale of each of the server's LoRAs for a request's choice. One that it leaves out is off."""
        count = len(self.defaults.loras)
        if unknown := [number for number, scale in (chosen or {}).items() if scale and not 0 <= number < count]:
            raise field_error("lora", f"lora has the id {unknown[0]}, and the model has {count} LoRAs, counted from 0")
        return list(self.defaults.lora_scales) if chosen is None else [chosen.get(at, 0.0) for at in range(count)]

    def adapters(self, chosen: Mapping[int, float] | None = None) -> list[Adapter]:
        """Return all the adapters of a request with this choice of LoRAs."""
        loras = zip(self.defaults.loras, self.lora_scales(chosen), strict=True)
        return [*self.defaults.params.adapters, *(lora.scaled(scale) for lora, scale in loras if scale)]

    def params(self, given: Mapping[str, Any]) -> SamplingParams:
        """Return the server's defaults overridden by a request's fields.

        A request's constraint replaces the default one, and its `samplers` unsets the defaults of those it leaves out.
        """
        values: dict[str, Any] = dict(vars(self.defaults.params))
        if constraints := CONSTRAINTS & given.keys():
            values |= dict.fromkeys(CONSTRAINTS)
        for name in constraints:
            require_constraint_size(name, given[name])
        if given.get("samplers") is not None:
            values |= dict.fromkeys(idle_parameters(values, given["samplers"]))
        values |= given
        if values.pop("n_discard", 0) and values["context_shift"]:
            raise field_error("n_discard", "n_discard is not supported; a context shift discards half")
        return SamplingParams(**values if values["context_shift"] else values | {"n_keep": None})

    def settings(self, params: SamplingParams) -> dict[str, Any]:
        """Return the resolved value of each sampler parameter. `samplers` includes those that are switched off."""
        order = self._file_settings.samplers if params.samplers is None else params.samplers
        return vars(request_settings(params, self._file_settings)) | {"samplers": order}

    def refuse_huge(self, text: str) -> None:
        """Refuse a text that is far too long for the context, before a route tokenizes it."""
        refuse_huge(text, self.llm.tokenizer, self.llm.context_length)

    def tokenize(self, prompt: Prompt) -> list[int]:
        """Return a prompt's tokens, refusing one that is far too long before it is tokenized."""
        return self.llm.tokenize(prompt, bounded=True)

    def tokenize_around(self, texts: Sequence[str], images: Sequence[InputImage]) -> list[int]:
        """Return the tokens of a plain prompt that has an image between each two of its texts."""
        return self.llm.prepare(ImageText(texts, images), bounded=True)

    def prompt_text(self, tokens: Sequence[int], marker: str) -> str:
        """Return a prompt's text with its control tokens, and with a marker for each run of an image's tokens."""
        runs = groupby(tokens, lambda token: isinstance(token, ImageToken))
        return "".join(
            marker if is_image else self.llm.tokenizer.decode(list(run), special=True) for is_image, run in runs
        )

    async def load_projector(self, image: InputImage) -> None:
        """Load the vision projector, by tokenizing an image. It may be downloaded, so only one thread waits."""
        async with self._loading_projector:
            if not self._has_projector:
                await asyncio.to_thread(self.tokenize_around, ["", ""], [image])
                self._has_projector = True

    def fitting(self, tokens: list[int]) -> list[int]:
        """Return a prompt's tokens, unless they leave no room in the context."""
        if len(tokens) >= self.llm.context_length:
            raise PromptTooLong(len(tokens), self.llm.context_length)
        return tokens

    async def generate(self, tasks: Sequence[Task]) -> list[Completion]:
        """Run the tasks as one batch, within the admission limit."""
        with self._admission.admit(len(tasks), held=1), _attribute_to_logit_bias(tasks):
            completions = await self.llm.agenerate_batch(*zip(*tasks, strict=True))
        for completion in completions:
            self._count(completion)
        return completions

    async def stream(self, tasks: Sequence[Task]) -> AsyncGenerator[tuple[int, Chunk], None]:
        """Yield each chunk with the index of its task. All tasks are checked before any runs."""
        with self._admission.admit(len(tasks), held=1):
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
        norm: int | None = None,
        context: int | None = None,
        truncate: bool | None = None,
        prompt_name: str | None = None,
    ) -> tuple[np.ndarray, int]:
        """Return an embedding for each text, and their total number of tokens."""
        if self.defaults.pooling == "none":
            raise ApiError(400, "with --pooling none there is a vector for each token, which only /embedding returns")
        vectors, lengths = await self.vectors(texts, context=context, truncate=truncate, prompt_name=prompt_name)
        if dimensions is not None:
            if not 1 <= dimensions <= vectors.shape[1]:
                raise field_error("dimensions", f"dimensions must be from 1 to {vectors.shape[1]}, not {dimensions}")
            vectors = vectors[:, :dimensions]
        return normalized(vectors, self.defaults.norm if norm is None else norm), sum(lengths)

    async def vectors(
        self,
        texts: Sequence[str | list[int]],
        *,
        context: int | None = None,
        truncate: bool | None = None,
        prompt_name: str | None = None,
    ) -> tuple[np.ndarray, list[int]]:
        """Return what `LLM.embed` does, unnormalized, and each text's length. `context` may lower the model's."""
        require_count("input", len(texts), limits.MAX_TEXTS, "texts")
        maximum, pooling = min(context or self.llm.context_length, self.llm.context_length), self.defaults.pooling
        cuts = self.defaults.truncate if truncate is None else truncate

        def encoded() -> list[list[int]]:
            prefix, encode = self.llm.prepare_embedding(prompt_name), partial(self._encode_within, maximum, cuts)
            return [prefix.encode(text, partial(encode, number)) for number, text in enumerate(texts)]

        inputs = await asyncio.to_thread(encoded)
        if pooling == "none":
            require_count("input", sum(map(len, inputs)), limits.MAX_TOKEN_VECTORS, "tokens")
        vectors = await self.llm.aembed(inputs, normalize=False, pooling=pooling, adapters=self.adapters())
        return vectors, list(map(len, inputs))

    async def rerank(self, query: str, documents: Sequence[str], *, truncate: bool | None = None) -> np.ndarray:
        """Return each document's score."""
        require_count("documents", len(documents), limits.MAX_TEXTS, "texts")
        cuts = self.defaults.truncate if truncate is None else truncate
        return await self.llm.arerank(query, documents, truncate=cuts, adapters=self.adapters())

    def token_text(self, token: int) -> str:
        """Return a token's text for log-probabilities.

        Part of a character is spelled as OpenAI does, so that no two tokens are alike.
        """
        data = self.llm.tokenizer.token_bytes(token, special=True)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _encode_within(self, context: int, truncate: bool, number: int, text: str | list[int]) -> list[int]:
        tokenizer = self.llm.tokenizer
        if truncate:
            return (
                tokenizer.encode(text, max_tokens=context)
                if isinstance(text, str)
                else truncated(tokenizer, text, context)
            )
        if len(tokens := self.tokenize(text)) > context:
            raise ContextOverflowError(f"text {number} has {len(tokens)} tokens, and the context is {context}")
        return tokens

    def _count(self, output: Output) -> None:
        self._metrics.generated.inc(len(output.tokens))
        if output.usage and output.timings:
            self._metrics.add_completion(output.usage, output.timings)


def normalized(vectors: np.ndarray, norm: int) -> np.ndarray:
    """Return rows that have a p-norm of 1. As in llama.cpp, -1 leaves them, and 0 scales them to the range of int16."""
    if norm < 0:
        return vectors
    # Scaling to a largest value of 1 comes first, so that no power overflows.
    unit = vectors / np.maximum(np.abs(vectors).max(axis=1, keepdims=True), np.float32(1e-30))
    return unit / np.maximum(np.linalg.norm(unit, norm, axis=1, keepdims=True), 1) if norm else unit * _INT16_RANGE


def idle_parameters(values: Mapping[str, Any], samplers: object) -> list[str]:
    """Return the fields of `SamplingParams` among `values` that switch on a sampler which `samplers` leaves out."""
    names, idle = sampler_names("samplers", samplers) or (), list[str]()
    while more := [
        key for name, key in enabled_samplers({**values, **dict.fromkeys(idle)}).items() if name not in names
    ]:
        idle += more
    return idle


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
