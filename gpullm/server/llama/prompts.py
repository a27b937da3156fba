"""The routes that show what a model would be given: tokens, texts and rendered chats."""

from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Response

from gpullm.server.bodies import FailFastList, RequestBody, parsed_body
from gpullm.server.llama.protocol import MEDIA_MARKER, LlamaModelsDependency
from gpullm.server.openai import ChatBody
from gpullm.server.openai.objects import mixed_tokens
from gpullm.server.wire import Json, json_response, json_response_in_thread

router = APIRouter()


class TokenizeBody(RequestBody):
    """The body of `/tokenize`."""

    model: str = ""
    content: Any = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(RequestBody):
    """The body of `/detokenize`."""

    model: str = ""
    tokens: FailFastList[int] = []


@router.post("/tokenize")
async def tokenize(
    models: LlamaModelsDependency, request: Annotated[TokenizeBody, parsed_body(TokenizeBody)]
) -> Response:
    """Return the tokens of a text, with their pieces on request."""
    service = await models.use(request.model)
    tokenizer = service.llm.tokenizer

    def with_piece(token: int) -> Json:
        data = tokenizer.token_bytes(token, special=True)
        with suppress(UnicodeDecodeError):
            return {"id": token, "piece": data.decode()}
        return {"id": token, "piece": list(data)}

    def content() -> Json:
        tokens = mixed_tokens("content", request.content, tokenizer, request.add_special, request.parse_special)
        return {"tokens": list(map(with_piece, tokens)) if request.with_pieces else tokens}

    return await json_response_in_thread(content)


@router.post("/detokenize")
async def detokenize(
    models: LlamaModelsDependency, request: Annotated[DetokenizeBody, parsed_body(DetokenizeBody)]
) -> Response:
    """Return the text of tokens, control tokens included."""
    service = await models.use(request.model)
    return await json_response_in_thread(
        lambda: {"content": service.llm.tokenizer.decode(request.tokens, special=True)}
    )


@router.post("/apply-template")
async def apply_template(
    models: LlamaModelsDependency, request: Annotated[ChatBody, parsed_body(ChatBody)]
) -> Response:
    """Return the prompt that a chat request would render to, with `/completion`'s marker for each image."""
    await models.read_images(request.model, request.inline_images)
    service = await models.use(request.model)

    def content() -> Json:
        return {
            "prompt": service.llm.render(service.chat(request.chat(lambda _: {"type": "text", "text": MEDIA_MARKER})))
        }

    return await json_response_in_thread(content)


@router.post("/chat/completions/input_tokens")
@router.post("/v1/chat/completions/input_tokens")
async def count_tokens(models: LlamaModelsDependency, request: Annotated[ChatBody, parsed_body(ChatBody)]) -> Response:
    """Return the length of the prompt that a chat request would render to."""
    await models.read_images(request.model, request.inline_images)
    service = await models.use(request.model)
    return json_response({"object": "response.input_tokens", "input_tokens": await service.count_tokens(request.chat)})
