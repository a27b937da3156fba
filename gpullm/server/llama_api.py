"""llama-server's own routes."""

import asyncio
import math
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Field

import gpullm
from gpullm.engine import Timings, Usage
from gpullm.sampling import SamplingParams
from gpullm.sampling.params import MAX_ALTERNATIVES
from gpullm.server import limits
from gpullm.server.bodies import Fields, Many, Sampling, parsed, token_limit
from gpullm.server.cutoff import Cutoff
from gpullm.server.failures import Failure, mistake
from gpullm.server.metrics import decode_seconds
from gpullm.server.openai_api import ChatRequest, input_usage, logprob_record
from gpullm.server.responses import EVENTS, Json, Stream, large, whole
from gpullm.server.service import Piece, Served, Service, choices, require_count
from gpullm.tokenizers import Infill, Tokenizer

router = APIRouter()

_RANDOM_SEED = 2**32 - 1  # -1, as `/props` of llama-server gives it


class Generation(Sampling):
    harmless = frozenset(
        {"id_slot", "slot_id", "n_cache_reuse", "sse_ping_interval", "t_max_prompt_ms"}
        | {"n_keep", "n_discard"}  # for a shift of the context, which never happens here
        | {"tfs_z", "penalize_nl"}  # retired
    )
    unsupported = {
        **dict.fromkeys(("post_sampling_probs", "timings_per_token", "return_progress"), (False,)),
        **dict.fromkeys(("lora", "image_data"), ([],)),
    }

    model: str = ""
    n_predict: int | None = None
    max_tokens: int | None = None
    n_cmpl: int = 1
    n_probs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    n_indent: int = Field(0, ge=0, le=2**16)
    t_max_predict_ms: float = 0
    logit_bias: Any = None
    stream: bool = False
    return_tokens: bool = False
    response_fields: Many[str] = Field([], max_length=256)

    def prompts(self, service: Service) -> list[list[int]]:
        raise NotImplementedError

    def params(self, service: Service) -> SamplingParams:
        given = self.sampling() | token_limit("max_tokens", self.max_tokens) | token_limit("n_predict", self.n_predict)
        if given.get("seed") == _RANDOM_SEED:
            given["seed"] = -1
        if given.get("max_tokens") == 0:  # llama.vim warms the cache with a temperature, and no samplers to use it
            given.pop("samplers", None)
        if self.logit_bias is not None:
            given["logit_bias"] = dict(_biases(self.logit_bias, service.llm.tokenizer))
        return service.params({**given, "logprobs": self.n_probs or None})

    def answers(self, service: Service) -> list["_Answer"]:
        name, prompts = service.named(self.model), self.prompts(service)
        tasks = choices(prompts, self.params(service), self.n_cmpl, "n_cmpl")
        return [
            _Answer(service, self, {"index": index, "model": name}, prompts[index // self.n_cmpl], params)
            for index, (_, params) in enumerate(tasks)
        ]


class CompletionRequest(Generation):
    prompt: Any

    def prompts(self, service: Service) -> list[list[int]]:
        are_several = isinstance(self.prompt, list) and not any(isinstance(part, int) for part in self.prompt)
        prompts = self.prompt if are_several else [self.prompt]
        require_count("prompt", len(prompts), limits.COMPLETIONS, "completions")
        for prompt in prompts:
            parts = prompt if isinstance(prompt, list) else [prompt]
            service.refuse_huge("".join(part for part in parts if isinstance(part, str)))
        return [_tokens("prompt", prompt, service.llm.tokenizer, add_special=True) for prompt in prompts]


class OtherFile(Fields):
    harmless = frozenset({"time"})

    text: str
    filename: str = "tmp"


class InfillRequest(Generation):
    input_prefix: str
    input_suffix: str
    input_extra: Many[OtherFile] = []
    prompt: str = ""

    def prompts(self, service: Service) -> list[list[int]]:
        files = [(file.filename, file.text) for file in self.input_extra]
        service.refuse_huge(self.prompt)
        begun = service.llm.tokenizer.encode(self.prompt, add_special=False, parse_special=False, continues=True)
        return [service.tokenize(Infill(self.input_prefix, self.input_suffix, files=files)) + begun]


class TokenizeRequest(Fields):
    model: str = ""
    content: Any = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(Fields):
    model: str = ""
    tokens: Many[int] = []


class RerankRequest(Fields):
    model: str = ""
    query: str
    documents: Many[str]
    top_n: int | None = Field(None, ge=0)
    return_documents: bool = False


def error(failure: Failure) -> Json:
    kind = "exceed_context_size_error" if failure.code == "context_length_exceeded" else failure.kind
    return {"error": {"code": failure.status, "message": failure.message, "type": kind}}


@router.get("/health")
@router.get("/v1/health")
async def health(service: Served) -> Response:
    if failure := service.llm.failure:
        raise Failure(503, str(failure))
    return whole({"status": "ok"})


@router.get("/metrics")
async def metrics(service: Served) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/props")
async def properties(service: Served) -> Response:
    llm = service.llm
    ends = {"bos_token": llm.tokenizer.bos_token, "eos_token": llm.tokenizer.eos_token}
    return whole(
        {
            "default_generation_settings": {
                "n_ctx": llm.context_length,
                "params": _settings(service, service.defaults),
            },
            "total_slots": llm.max_sequences,
            "model_alias": service.name,
            "model_path": service.name,  # where the file lies is no client's business
            "modalities": {"vision": False, "audio": False},
            "chat_template": llm.chat_template or "",
            **{name: "" if token is None else service.token_text(token) for name, token in ends.items()},
            "build_info": f"gpullm {gpullm.__version__}",
        }
    )


@router.post("/completion")
@router.post("/completions")
async def completion(service: Served, request: Annotated[CompletionRequest, parsed(CompletionRequest)]) -> Response:
    return await _respond(service, request)


@router.post("/infill")
async def infill(service: Served, request: Annotated[InfillRequest, parsed(InfillRequest)]) -> Response:
    return await _respond(service, request)


@router.post("/tokenize")
async def tokenize(service: Served, request: Annotated[TokenizeRequest, parsed(TokenizeRequest)]) -> Response:
    service.named(request.model)
    tokenizer = service.llm.tokenizer

    def with_piece(token: int) -> Json:
        data = tokenizer.token_bytes(token, special=True)
        with suppress(UnicodeDecodeError):
            return {"id": token, "piece": data.decode()}
        return {"id": token, "piece": list(data)}

    def content() -> Json:
        tokens = _tokens("content", request.content, tokenizer, request.add_special, request.parse_special)
        return {"tokens": list(map(with_piece, tokens)) if request.with_pieces else tokens}

    return await large(content)


@router.post("/detokenize")
async def detokenize(service: Served, request: Annotated[DetokenizeRequest, parsed(DetokenizeRequest)]) -> Response:
    service.named(request.model)
    return await large(lambda: {"content": service.llm.tokenizer.decode(request.tokens, special=True)})


@router.post("/apply-template")
async def apply_template(service: Served, request: Annotated[ChatRequest, parsed(ChatRequest)]) -> Response:
    service.named(request.model)
    return await large(lambda: {"prompt": service.llm.render(request.chat())})


@router.post("/rerank")
@router.post("/v1/rerank")
async def rerank(service: Served, request: Annotated[RerankRequest, parsed(RerankRequest)]) -> Response:
    name, query, documents = service.named(request.model), request.query, request.documents
    require_count("documents", len(documents), limits.TEXTS, "texts")
    scores = (await service.llm.arerank(query, documents)).tolist()

    def result(index: int) -> Json:
        document = {"document": {"text": documents[index]}} if request.return_documents else {}
        return {"index": index, "relevance_score": scores[index], **document}

    def content() -> Json:
        best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: request.top_n]
        tokens = sum(len(service.llm.tokenizer.encode_pair(query, document)[0]) for document in documents)
        return {"object": "list", "model": name, "results": list(map(result, best)), "usage": input_usage(tokens)}

    return await large(content)


class _Answer:
    """One completion of a request: its task, and the objects that its pieces become."""

    def __init__(
        self, service: Service, request: Generation, head: Json, prompt: list[int], params: SamplingParams
    ) -> None:
        self._service, self._request, self._head, self._tokenizer = service, request, head, service.llm.tokenizer
        self._generated: list[int] = []
        self._cutoff = None
        if request.n_indent or request.t_max_predict_ms > 0:
            if params.ignore_eos or any(one is not None for one in (params.json_schema, params.grammar, params.regex)):
                raise ValueError("n_indent and t_max_predict_ms cannot end a text under a constraint or ignore_eos")
            self._cutoff = Cutoff(self._tokenizer, request.n_indent, max(request.t_max_predict_ms, 0) / 1000)
        self.prompt, self.params = prompt, replace(params, logits_processor=self._cutoff) if self._cutoff else params

    def of(self, piece: Piece) -> Json:
        request = self._request
        self._generated += piece.tokens
        content = {
            **self._head,
            "content": self._cutoff.kept(piece.text) if self._cutoff else piece.text,
            "tokens": piece.tokens if request.stream or request.return_tokens else [],
            "stop": bool(piece.finish_reason),
            "tokens_predicted": len(self._generated),
            "tokens_evaluated": len(self.prompt),
        }
        if piece.logprobs is not None:
            content["completion_probabilities"] = [logprob_record(self._service, record) for record in piece.logprobs]
        if not (piece.usage and piece.timings):
            return content
        is_full = len(self.prompt) + len(self._generated) == self._service.llm.context_length
        content |= {
            **self._ending(piece),
            "truncated": is_full and piece.finish_reason == "length",
            "tokens_cached": piece.usage.cached_tokens,
            "generation_settings": _settings(self._service, self.params),
            "timings": _timings(piece.usage, piece.timings),
        }
        if self._tokenizer.has_text and (not request.response_fields or "prompt" in request.response_fields):
            content["prompt"] = self._tokenizer.decode(self.prompt, special=True)
        return dict(_chosen(content, request.response_fields)) if request.response_fields else content

    def _ending(self, piece: Piece) -> Json:
        if piece.finish_reason == "length" or (self._cutoff and self._cutoff.is_reached):
            return {"stop_type": "limit", "stopping_word": ""}
        said = (token for token in self._generated if token not in self._tokenizer.end_tokens)
        text = b"".join(self._tokenizer.token_bytes(one, special=True) for one in said).decode(errors="replace")
        word = min((word for word in self.params.stop if word in text), key=text.index, default="")
        return {"stop_type": "word" if word else "eos", "stopping_word": word}


async def _respond(service: Service, request: Generation) -> Response:
    answers = await asyncio.to_thread(request.answers, service)
    tasks = [(answer.prompt, answer.params) for answer in answers]

    async def events() -> AsyncGenerator[Json, None]:
        async with aclosing(service.stream(tasks)) as chunks:
            async for index, chunk in chunks:
                if not chunk.finish_reason:
                    yield answers[index].of(chunk)
                    continue
                # Clients take no text from the last event, which spells out the whole prompt.
                if chunk.tokens:
                    yield answers[index].of(replace(chunk, finish_reason=None, usage=None))
                yield await asyncio.to_thread(answers[index].of, replace(chunk, text="", tokens=[], logprobs=None))

    if request.stream:
        return Stream(events(), EVENTS, error)
    results = list(zip(answers, await service.generate(tasks), strict=True))
    return await large(lambda: [_Answer.of(*each) for each in results] if results[1:] else _Answer.of(*results[0]))


def _tokens(field: str, text: object, tokenizer: Tokenizer, add_special: bool, parse_special: bool = True) -> list[int]:
    """Of a string, or of a list of strings and ids, which gets a BOS only if it starts with a string."""
    tokens: list[int] = []
    for place, part in enumerate(text if isinstance(text, list) else [text]):
        if isinstance(part, str):
            tokens += tokenizer.encode(part, add_special=add_special and not place, parse_special=parse_special)
        elif type(part) is int and isinstance(text, list) and 0 <= part < len(tokenizer):
            tokens.append(part)
        else:
            raise mistake(field, f"{field} must be a string, or a list of strings and ids under {len(tokenizer)}")
    return tokens


def _biases(given: object, tokenizer: Tokenizer) -> Iterator[tuple[int, object]]:
    """From pairs or an object. A text stands for each of its tokens, and `false` is a ban."""
    if isinstance(given, dict):
        given = [[int(key) if re.fullmatch("[0-9]{1,10}", key) else key, bias] for key, bias in given.items()]
    if not isinstance(given, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        raise mistake("logit_bias", "logit_bias must be a list of pairs of a token and a bias")
    for text, bias in given:
        if isinstance(text, str):
            text = tokenizer.encode(text, add_special=False, parse_special=False, continues=True)
        for token in _tokens("logit_bias", text if isinstance(text, list) else [text], tokenizer, add_special=False):
            yield token, -math.inf if bias is False else bias


def _chosen(content: Json, paths: list[str]) -> Iterator[tuple[str, object]]:
    """A path such as `timings/prompt_n` is its own key. One that leads nowhere is left out."""
    for path in paths:
        with suppress(KeyError, TypeError):
            value: Any = content
            for key in path.split("/"):
                value = value[key]
            yield path, value


def _settings(service: Service, params: SamplingParams) -> Json:
    limit, seed = (-1 if value is None else value for value in (params.max_tokens, params.seed))
    rest = {"n_predict": limit, "seed": seed, "stop": params.stop, "ignore_eos": params.ignore_eos}
    return service.settings(params) | rest


def _timings(usage: Usage, timings: Timings) -> Json:
    content: Json = {"cache_n": usage.cached_tokens}
    for name, count, seconds in (
        ("prompt", usage.prompt_tokens - usage.cached_tokens, timings.prompt),
        ("predicted", usage.completion_tokens, decode_seconds(timings)),
    ):
        # The first token comes out of the prompt's last step.
        timed = count - (name == "predicted")
        content |= {
            f"{name}_n": count,
            f"{name}_ms": 1000 * seconds,
            f"{name}_per_token_ms": 1000 * seconds / timed if timed > 0 else 0.0,
            f"{name}_per_second": timed / seconds if timed > 0 and seconds else 0.0,
        }
    if usage.drafted_tokens:
        content |= {"draft_n": usage.drafted_tokens, "draft_n_accepted": usage.accepted_tokens}
    return content
