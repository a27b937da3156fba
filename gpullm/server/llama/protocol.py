"""What llama-server's routes have in common: how they find a model, read prompts, and report settings and errors."""

from collections.abc import Mapping
from typing import Annotated

from fastapi import Depends, Request

from gpullm.sampling import SamplingParams
from gpullm.server.errors import ApiError, PromptTooLong, field_error
from gpullm.server.models import Models, ServedModel
from gpullm.server.service import Service
from gpullm.server.wire import Json

MEDIA_MARKER = "<__media__>"  # stands for an image in a plain prompt
RANDOM_SEED = 2**32 - 1  # -1, as llama-server prints it


class LlamaModels(Models):
    """The pool as llama-server has it: any name means the only model, and `?autoload=false` loads none."""

    def __init__(self, request: Request) -> None:
        super().__init__(request.app.state.pool, request.state.leases)
        self._may_load = request.query_params.get("autoload", "true") in ("true", "1")

    async def find(self, name: str, ability: str = "generate") -> ServedModel:
        return self.pool.only or await self.pool.find(name, ability)

    async def use(self, name: str, ability: str = "generate", *, keep_alive: float | None = None) -> Service:
        if not (self._may_load or (await self.find(name, ability)).service):
            raise ApiError(400, "model is not loaded", code="model_not_loaded")
        return await super().use("" if self.pool.only else name, ability, keep_alive=keep_alive)


async def _models(request: Request) -> LlamaModels:  # FastAPI would give a plain function a thread
    return LlamaModels(request)


LlamaModelsDependency = Annotated[LlamaModels, Depends(_models)]


def error(failure: ApiError) -> Json:
    """Return an error in llama-server's format."""
    kind = "exceed_context_size_error" if failure.code == "context_length_exceeded" else failure.kind
    sizes = {"n_prompt_tokens": failure.tokens, "n_ctx": failure.context} if isinstance(failure, PromptTooLong) else {}
    return {"error": {"code": failure.status, "message": failure.message, "type": kind, **sizes}}


def listed_prompts(field: str, given: object) -> list[object]:
    """Return the prompts in a field that has one or several. Each is a text, or a list of texts and ids."""

    def unwrapped(prompt: object) -> object:
        if not isinstance(prompt, dict):
            return prompt
        if prompt.get("multimodal_data"):
            raise field_error(field, "multimodal_data is not supported here, since only text can be embedded")
        return prompt.get("prompt_string")

    are_several = isinstance(given, list) and int not in map(type, given)
    return list(map(unwrapped, given if isinstance(given, list) and are_several else [given]))


def refuse_huge(service: Service, prompt: object) -> None:
    """Refuse one of `listed_prompts` whose text is far too long for the context, before it is tokenized."""
    parts = prompt if isinstance(prompt, list) else [prompt]
    service.refuse_huge("".join(part for part in parts if isinstance(part, str)))


def settings(service: Service, params: SamplingParams, lora: Mapping[int, float] | None = None) -> Json:
    """Return `generation_settings`, which a client may send back as a request's fields."""
    limit = -1 if params.max_tokens is None else params.max_tokens
    return service.settings(params) | {
        "n_predict": limit,
        "max_tokens": limit,
        "seed": -1 if params.seed is None else params.seed,
        "stop": params.stop,
        "ignore_eos": params.ignore_eos,
        "n_keep": params.n_keep or 0,
        "n_probs": params.logprobs or 0,
        "post_sampling_probs": params.post_sampling_logprobs,
        "lora": [{"id": number, "scale": scale} for number, scale in enumerate(service.lora_scales(lora))],
    }
