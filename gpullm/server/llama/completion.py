"""The routes that generate: `/completion`, `/infill`, and OpenAI's chat without its `/v1`."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import AfterValidator, Field

from gpullm.sampling import SamplingParams
from gpullm.sampling.params import MAX_TOP_LOGPROBS, SAMPLER_PARAMETERS
from gpullm.sampling.stages import canonical_name
from gpullm.server import limits
from gpullm.server.bodies import ANY_OBJECT, FailFastList, RequestBody, parsed_body
from gpullm.server.errors import field_error
from gpullm.server.extensions import ExtendedBody
from gpullm.server.images import ImageField
from gpullm.server.llama.early_stop import EarlyStop
from gpullm.server.llama.protocol import (
    MEDIA_MARKER,
    RANDOM_SEED,
    LlamaModels,
    LlamaModelsDependency,
    error,
    listed_prompts,
    refuse_huge,
    settings,
)
from gpullm.server.openai import ChatBody, logprob_record
from gpullm.server.openai.chat import chat_completions
from gpullm.server.openai.objects import mixed_tokens, token_biases
from gpullm.server.request import GenerationRequest
from gpullm.server.service import Output, Service, Task, idle_parameters, require_count
from gpullm.server.wire import EVENTS, Json, StreamResponse, json_response_in_thread
from gpullm.tokenizers import Infill

router = APIRouter()

_CLAMPED = {**dict.fromkeys(("top_p", "min_p", "typical_p", "xtc_probability", "xtc_threshold"), 1), "mirostat": 2}


class GenerationBody(ExtendedBody):
    """The fields that `/completion` and `/infill` share."""

    unsupported = {**ExtendedBody.unsupported, "image_data": ([],)}
    spellings = {**ExtendedBody.spellings, "n": "n_cmpl", "logprobs": "n_probs"}

    model: str = ""
    n_cmpl: int = 1
    n_probs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | bool = 0
    n_indent: int = Field(0, ge=0, le=2**16)
    t_max_predict_ms: float = 0
    logit_bias: Any = None
    return_tokens: bool = False
    response_fields: FailFastList[str] = Field([], max_length=256)

    def prompts(self, service: Service) -> list[list[int]]:
        """Return the tokens of each prompt."""
        raise NotImplementedError

    def translate(self, service: Service) -> GenerationRequest:
        """Return the request in the server's own terms."""
        given = _as_llama_server_reads(self.sampling()) | self.reporting(int(self.n_probs) or None)
        if self.logit_bias is not None:
            given["logit_bias"] = dict(token_biases(self.logit_bias, service.llm.tokenizer))
        return GenerationRequest(
            prompts=[service.fitting(prompt) for prompt in self.prompts(service)],
            sampling=given,
            choices=self.n_cmpl,
            choices_field="n_cmpl",
            lora=self.lora_scales(),
        )


class MediaPrompt(RequestBody):
    """A prompt with images, each of which takes the place of the next marker in its text."""

    prompt_string: str
    multimodal_data: FailFastList[ImageField]

    def tokens(self, service: Service) -> list[int]:
        """Return its tokens."""
        texts, images = self.prompt_string.split(MEDIA_MARKER), self.multimodal_data
        if len(texts) != len(images) + 1:
            counts = f"{len(texts) - 1} times, and multimodal_data has {len(images)} images"
            raise field_error("prompt", f"prompt_string has {MEDIA_MARKER} {counts}")
        return service.tokenize_around(texts, [image.decoded for image in images])


def _with_media_prompts(given: object) -> object:
    def parsed(prompt: object) -> object:
        return (
            MediaPrompt.model_validate(prompt) if isinstance(prompt, dict) and prompt.get("multimodal_data") else prompt
        )

    return list(map(parsed, given)) if isinstance(given, list) else parsed(given)


class CompletionBody(GenerationBody):
    """The body of `/completion`."""

    prompt: Annotated[Any, AfterValidator(_with_media_prompts)]

    def prompts(self, service: Service) -> list[list[int]]:
        prompts = listed_prompts("prompt", self.prompt)
        require_count("prompt", len(prompts), limits.MAX_COMPLETIONS, "completions")
        for prompt in prompts:
            refuse_huge(service, prompt)
        return [
            one.tokens(service)
            if isinstance(one, MediaPrompt)
            else mixed_tokens("prompt", one, service.llm.tokenizer, add_special=True)
            for one in prompts
        ]


class ExtraFile(RequestBody):
    """Another file of the project, which an infill request gives as context."""

    text: str
    filename: str = "tmp"


class InfillBody(GenerationBody):
    """The body of `/infill`."""

    input_prefix: str
    input_suffix: str
    input_extra: FailFastList[ExtraFile] = []
    prompt: str = ""

    def prompts(self, service: Service) -> list[list[int]]:
        files = [(file.filename, file.text) for file in self.input_extra]
        service.refuse_huge(self.prompt)
        begun = service.llm.tokenizer.encode(self.prompt, add_special=False, parse_special=False, continues=True)
        return [service.tokenize(Infill(self.input_prefix, self.input_suffix, files=files)) + begun]


@router.post("/completion")
@router.post("/completions")
async def completion(
    models: LlamaModelsDependency, request: Annotated[CompletionBody, parsed_body(CompletionBody)]
) -> Response:
    """Continue one or more prompts, with no chat template."""
    return await _respond(models, request)


@router.post("/infill")
async def infill(models: LlamaModelsDependency, request: Annotated[InfillBody, parsed_body(InfillBody)]) -> Response:
    """Fill in the middle between a prefix and a suffix."""
    return await _respond(models, request)


@router.post("/chat/completions")
async def chat(models: LlamaModelsDependency, request: Annotated[ChatBody, parsed_body(ChatBody)]) -> Response:
    """Answer as `/v1/chat/completions` does."""
    return await chat_completions(models, request)


class _Choice:
    """One completion of a request: its task, and the JSON that its outputs become."""

    def __init__(self, service: Service, request: GenerationBody, index: int, task: Task) -> None:
        self._service, self._request, self._index, self._tokenizer = service, request, index, service.llm.tokenizer
        self._count, self._has_new_line, self._early_stop = 0, False, None
        self.prompt, self.params = service.tokenize(task[0]), task[1]
        if request.n_indent or request.t_max_predict_ms > 0:
            if _must_go_on(self.params):
                raise ValueError("n_indent and t_max_predict_ms cannot end a text under a constraint or ignore_eos")
            self._early_stop = EarlyStop(self._tokenizer, request.n_indent, max(request.t_max_predict_ms, 0) / 1000)
            self.params = replace(self.params, logits_processor=self._early_stop)

    def to_json(self, output: Output) -> Json:
        """Return the response, or the stream event, for the next output."""
        request, service = self._request, self._service
        text = self._early_stop.trim(output.text) if self._early_stop else output.text
        self._count, self._has_new_line = self._count + len(output.tokens), self._has_new_line or "\n" in text
        content = {
            "index": self._index,
            "model": request.model or service.name,
            "id_slot": -1,  # which stands for any, as the prefix cache is shared
            "content": text,
            "tokens": output.tokens if request.stream or request.return_tokens else [],
            "stop": bool(output.finish_reason),
            "tokens_predicted": self._count,
            "tokens_evaluated": len(self.prompt),
            **request.measurements(output),
        }
        if output.logprobs:
            records = (logprob_record(service, record) for record in output.logprobs)
            content["completion_probabilities"] = list(map(request.probabilities, records))
        if not (output.finish_reason and output.usage):
            return content
        is_cut = output.finish_reason == "length" and output.stop_string is None
        is_limited = is_cut or bool(self._early_stop and self._early_stop.is_reached)
        surplus = len(self.prompt) + self._count - service.llm.context_length
        content |= {
            "stop_type": "limit" if is_limited else "eos" if output.stop_string is None else "word",
            "stopping_word": output.stop_string or "",
            "has_new_line": self._has_new_line,
            "truncated": surplus > 0 or (is_cut and not surplus),
            "tokens_cached": output.usage.cached_tokens,
            "generation_settings": settings(service, self.params, request.lora_scales()) | {"stream": request.stream},
        }
        if self._tokenizer.has_text and (not request.response_fields or "prompt" in request.response_fields):
            content["prompt"] = service.prompt_text(self.prompt, MEDIA_MARKER)
        return dict(_select_fields(content, request.response_fields)) if request.response_fields else content


async def _respond(models: LlamaModels, request: GenerationBody) -> Response:
    await models.read_images(request.model, request.inline_images)
    if request.stream:
        return StreamResponse(_events(models, request), EVENTS, error, request.keep_alive_seconds)
    choices = await asyncio.to_thread(_choices, service := await models.use(request.model), request)
    results = list(zip(choices, await service.generate([(one.prompt, one.params) for one in choices]), strict=True))
    return await json_response_in_thread(
        lambda: [_Choice.to_json(*each) for each in results] if results[1:] else _Choice.to_json(*results[0])
    )


async def _events(models: LlamaModels, request: GenerationBody) -> AsyncGenerator[Json, None]:
    choices = await asyncio.to_thread(_choices, service := await models.use(request.model), request)
    async with aclosing(service.stream([(one.prompt, one.params) for one in choices])) as chunks:
        async for index, chunk in chunks:
            to_json = choices[index].to_json
            if chunk.finish_reason:  # clients take no text from the last event, which spells out the whole prompt
                if chunk.tokens:
                    timings = chunk.timings if request.timings_per_token else None
                    yield to_json(replace(chunk, finish_reason=None, timings=timings))
                yield await asyncio.to_thread(to_json, replace(chunk, text="", tokens=[], logprobs=None))
            elif chunk.tokens or request.return_progress:
                yield to_json(chunk)


def _choices(service: Service, request: GenerationBody) -> list[_Choice]:
    """Return `n_cmpl` choices for each prompt."""
    return [_Choice(service, request, *each) for each in enumerate(service.tasks(request.translate(service)))]


def _as_llama_server_reads(sampling: dict[str, Any]) -> dict[str, Any]:
    """Return sampling fields without the contradictions and excesses that llama-server passes over."""
    given = dict(sampling)
    for name, maximum in _CLAMPED.items():
        if type(given.get(name)) in (int, float):
            given[name] = min(max(given[name], 0), maximum)
    if type(given.get("dry_base")) in (int, float) and given["dry_base"] < 1:
        del given["dry_base"]
    if given.get("seed") == RANDOM_SEED:
        given["seed"] = -1
    if isinstance(given.get("stop"), list):
        given["stop"] = [word for word in given["stop"] if word != ""]
    if given.get("stop") == []:
        del given["stop"]
    if "grammar" in given:
        given.pop("json_schema", None)
    elif given.get("json_schema") == {}:
        given["json_schema"] = ANY_OBJECT
    if given.get("mirostat"):  # which replaces the chain
        given.pop("samplers", None)
    if isinstance(names := given.get("samplers"), list):  # front ends still list retired ones, such as tfs_z
        given["samplers"] = [name for name in names if not isinstance(name, str) or canonical_name(name)]
    if "samplers" in given:
        checked = SamplingParams(**{key: given[key] for key in given.keys() & SAMPLER_PARAMETERS.keys() - {"samplers"}})
        given |= dict.fromkeys(idle_parameters(vars(checked), given["samplers"]))
    return given


def _must_go_on(params: SamplingParams) -> bool:
    return params.ignore_eos or any(one is not None for one in (params.json_schema, params.grammar, params.regex))


def _select_fields(content: Json, paths: list[str]) -> Iterator[tuple[str, object]]:
    """Yield the value at each path, such as `timings/prompt_n`, keyed by the path. A missing one is left out."""
    for path in paths:
        with suppress(KeyError, TypeError):
            value: Any = content
            for key in path.split("/"):
                value = value[key]
            yield path, value
