"""`/v1/embeddings`."""

import asyncio
import base64
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from gpullm.server import limits
from gpullm.server.bodies import (
    RequestBody,
    parsed_body,
)
from gpullm.server.errors import field_error
from gpullm.server.models import ModelsDependency
from gpullm.server.openai import cl100k
from gpullm.server.openai.objects import input_usage
from gpullm.server.service import require_count
from gpullm.server.wire import Json, json_response_in_thread
from gpullm.tokenizers import Tokenizer

router = APIRouter(prefix="/v1")


class EmbeddingBody(RequestBody):
    """The body of `/v1/embeddings`."""

    model: str = ""
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    embd_normalize: int | None = Field(None, ge=-1, lt=2**31)

    def texts(self, tokenizer: Tokenizer) -> list[str]:
        """Return `input` as a list of strings."""
        are_several = isinstance(self.input, list) and not (self.input and type(self.input[0]) is int)
        inputs = self.input if are_several else [self.input]
        require_count("input", len(inputs), limits.MAX_TEXTS, "texts")
        return [_text(one, tokenizer) for one in inputs]


@router.post("/embeddings")
async def embeddings(
    models: ModelsDependency, request: Annotated[EmbeddingBody, parsed_body(EmbeddingBody)]
) -> Response:
    """Return a vector for each text, as floats or base64."""
    service = await models.use(request.model, "embed")
    name = request.model or service.name
    texts = await asyncio.to_thread(request.texts, service.llm.tokenizer)
    vectors, tokens = await service.embed(
        texts, request.dimensions, norm=request.embd_normalize, prompt_name=request.prompt_name
    )

    def content() -> Json:
        is_packed = request.encoding_format == "base64"
        rows = [base64.b64encode(row.astype("<f4")).decode() if is_packed else row.tolist() for row in vectors]
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        return {"object": "list", "model": name, "data": data, "usage": input_usage(tokens)}

    return await json_response_in_thread(content)


def _text(given: object, tokenizer: Tokenizer) -> str:
    """Return one input as text. Ids are OpenAI's, unless they have the special tokens that this model adds."""
    if isinstance(given, str):
        return given
    if not isinstance(given, list) or not given or not all(type(token) is int for token in given):
        raise field_error("input", "input must be a string, a list of token ids, or a list of either")
    frame = set(tokenizer.encode(""))
    if not frame or not frame <= {given[0], given[-1]} or not all(0 <= token < len(tokenizer) for token in given):
        return cl100k.decode(given)
    if tokenizer.encode(text := tokenizer.decode(given)) != given:
        raise field_error("input", "input has token ids that could be this model's or OpenAI's; send text")
    return text
