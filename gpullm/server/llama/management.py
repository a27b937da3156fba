"""The routes that describe the server and change its state: health, metrics, models, slots and LoRAs."""

from typing import Annotated

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from gpullm.server.bodies import FailFastList, RequestBody, parsed_body
from gpullm.server.errors import ApiError
from gpullm.server.extensions import LoraScale, scales_by_id
from gpullm.server.llama.protocol import MEDIA_MARKER, LlamaModelsDependency, settings
from gpullm.server.models import ModelsDependency, ServedModel
from gpullm.server.openai.models import capability_record, model_record
from gpullm.server.wire import Json, json_response
from gpullm.version import __version__

router = APIRouter()

_SUCCESS = {"success": True}


class ModelBody(RequestBody):
    """The body of `/models/load` and `/models/unload`."""

    model: str


class LoraList(RequestBody):
    """The body of `/lora-adapters`, which is a bare list."""

    lora: FailFastList[LoraScale]


@router.get("/health")
@router.get("/v1/health")
async def health(models: ModelsDependency) -> Response:
    """Answer 200, or 503 once an engine has failed."""
    if cause := next(filter(None, (service.llm.failure for service in models.pool.services)), None):
        raise ApiError(503, str(cause))
    return json_response({"status": "ok"})


@router.get("/metrics")
async def metrics(models: ModelsDependency) -> Response:
    """Return the metrics in Prometheus's text format."""
    return Response(generate_latest(models.pool.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/models")
async def list_models(models: ModelsDependency) -> Response:
    """List the models with their status, as llama-server's router does."""
    served = await models.pool.models()
    entries = [
        await model_record(models.pool, model, model.name)
        | {"aliases": model.names[1:], "tags": [], "status": {"value": _status(model, models.pool.only is model)}}
        for model in served
    ]
    return json_response({"object": "list", "data": entries, "models": list(map(capability_record, entries))})


@router.post("/models/load")
async def load(models: ModelsDependency, request: Annotated[ModelBody, parsed_body(ModelBody)]) -> Response:
    """Load a model, and answer once it is ready."""
    await models.use(request.model)
    return json_response(_SUCCESS)


@router.post("/models/unload")
async def unload(models: ModelsDependency, request: Annotated[ModelBody, parsed_body(ModelBody)]) -> Response:
    """Unload a model, and answer once its requests have ended and its memory is free."""
    if (model := await models.pool.find(request.model)).is_pinned:
        raise ApiError(400, f"model {model.name!r} cannot be loaded again, so it is never unloaded", field="model")
    await models.pool.unload(model, "a client asked for that")
    return json_response(_SUCCESS)


@router.get("/props")
async def properties(models: LlamaModelsDependency, model: str = "") -> Response:
    """Describe a model and its default settings. This neither wakes a single model nor keeps one from sleeping."""
    description = await (served := await models.find(model)).describe()
    service = served.service or (None if models.pool.only else await models.use(model))
    able, sees = description.abilities, await models.pool.reads_images(served, may_be_stale=True)
    content: Json = {
        "default_generation_settings": {"n_ctx": description.context_length},
        "model_alias": served.name,
        "model_path": served.name,  # where the file lies is no client's business
        "modalities": {"vision": sees, "video": False, "audio": False},
        "media_marker": MEDIA_MARKER,
        "chat_template": description.chat_template or "",
        "chat_template_caps": dict.fromkeys(("supports_tools", "supports_tool_calls"), "tools" in able),
        "endpoint_metrics": True,
        **dict.fromkeys(("endpoint_props", "ui", "webui"), False),
        "build_info": f"gpullm {__version__}",
        "is_sleeping": not service,
    }
    if service:
        llm, params = service.llm, settings(service, service.defaults.params)
        ends = {"bos_token": llm.tokenizer.bos_token, "eos_token": llm.tokenizer.eos_token}
        content |= {name: "" if token is None else service.token_text(token) for name, token in ends.items()}
        content |= {"total_slots": llm.max_sequences, "endpoint_slots": service.defaults.shows_slots}
        content["default_generation_settings"] = {"n_ctx": llm.context_length, "params": params}
    return json_response(content)


@router.get("/slots")
async def slots(models: LlamaModelsDependency, model: str = "", fail_on_no_slot: str = "") -> Response:
    """Say how many of a model's sequences are in use, and nothing of what they hold."""
    service = await models.use(model)
    if not service.defaults.shows_slots:
        raise ApiError(403, "the server was started with --no-slots")
    llm, activity = service.llm, service.llm.activity
    if fail_on_no_slot and (activity.waiting or activity.running >= llm.max_sequences):
        raise ApiError(503, "no slot available")
    numbers = range(llm.max_sequences)
    return json_response(
        [{"id": at, "n_ctx": llm.context_length, "is_processing": at < activity.running} for at in numbers]
    )


@router.post("/slots/{slot}")
async def change_slot() -> Response:
    """Refuse to save, restore or erase a slot."""
    raise ApiError(400, "slot actions are not supported, as requests share one prefix cache; see --prompt-cache")


@router.post("/props")
async def change_properties() -> Response:
    """Refuse to change the defaults."""
    raise ApiError(400, "changing props is not supported; the server's flags set them")


@router.get("/lora-adapters")
async def list_loras(models: LlamaModelsDependency, model: str = "") -> Response:
    """List the LoRAs by their files' names, with the scales of a request that chooses none."""
    defaults = (await models.use(model)).defaults
    loras = enumerate(zip(defaults.loras, defaults.lora_scales, strict=True))
    return json_response([{"id": at, "path": lora.name, "scale": scale} for at, (lora, scale) in loras])


@router.post("/lora-adapters")
async def scale_loras(
    models: LlamaModelsDependency,
    request: Annotated[LoraList, parsed_body(LoraList, list_field="lora")],
    model: str = "",
) -> Response:
    """Set those scales, for the requests that start from now on. A LoRA that is left out gets 0."""
    service = await models.use(model)
    service.defaults.lora_scales[:] = service.lora_scales(scales_by_id(request.lora))
    return json_response(_SUCCESS)


def _status(model: ServedModel, is_only: bool) -> str:
    return "loaded" if model.service else "loading" if model.loading else "sleeping" if is_only else "unloaded"
