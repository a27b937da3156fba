"""`/embedding`, which unlike OpenAI's route takes this model's token ids, and can give a vector for each token."""

import asyncio
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Response
from pydantic import Field

from gpullm.server import limits
from gpullm.server.bodies import RequestBody, parsed_body
from gpullm.server.llama.protocol import LlamaModelsDependency, listed_prompts, refuse_huge
from gpullm.server.openai.objects import mixed_tokens
from gpullm.server.service import Service, normalized, require_count
from gpullm.server.wire import Json, json_response_in_thread

router = APIRouter()


class EmbeddingBody(RequestBody):
    """The body of `/embedding`."""

    spellings = {"content": "input"}

    model: str = ""
    input: Any
    prompt_name: str | None = None
    embd_normalize: int | None = Field(None, ge=-1, lt=2**31)

    def texts(self, service: Service) -> list[str | list[int]]:
        """Return each input as a text or as ids."""

        def text(prompt: object) -> str | list[int]:
            if isinstance(prompt, str):
                return prompt
            refuse_huge(service, prompt)
            return mixed_tokens("input", prompt, service.llm.tokenizer, add_special=True)

        prompts = listed_prompts("input", self.input)
        require_count("input", len(prompts), limits.MAX_TEXTS, "texts")
        return list(map(text, prompts))


@router.post("/embedding")
@router.post("/embeddings")
async def embedding(
    models: LlamaModelsDependency, request: Annotated[EmbeddingBody, parsed_body(EmbeddingBody)]
) -> Response:
    """Return a list of vectors for each input: one that is normalized, or without pooling a raw one for each token."""
    service = await models.use(request.model, "embed")
    texts = await asyncio.to_thread(request.texts, service)
    vectors, lengths = await service.vectors(texts, prompt_name=request.prompt_name)
    norm = service.defaults.norm if request.embd_normalize is None else request.embd_normalize

    def content() -> list[Json]:
        is_pooled = service.defaults.pooling != "none"
        each = (
            list(normalized(vectors, norm)[:, None])
            if is_pooled
            else np.split(vectors, np.cumsum(lengths[:-1], dtype=int))
        )
        return [{"index": index, "embedding": rows.tolist()} for index, rows in enumerate(each)]

    return await json_response_in_thread(content)
