"""`/v1/models`."""

from fastapi import APIRouter, Response

from gpullm.server.models import ModelPool, ModelsDependency, ServedModel
from gpullm.server.wire import Json, json_response

router = APIRouter(prefix="/v1")


@router.get("/models")
async def list_models(models: ModelsDependency) -> Response:
    """List each model under each of its names."""
    served = await models.pool.models()
    entries = [await model_record(models.pool, model, name) for model in served for name in model.names]
    return json_response({"object": "list", "data": entries, "models": list(map(capability_record, entries))})


@router.get("/models/{name:path}")
async def retrieve_model(models: ModelsDependency, name: str) -> Response:
    """Describe a model under one of its names."""
    model = await models.pool.find(name)
    return json_response(await model_record(models.pool, model, name or model.name))


async def model_record(pool: ModelPool, model: ServedModel, name: str) -> Json:
    """Return a model's entry in a listing, under one of its names."""
    entry = {"id": name, "object": "model", "created": int(model.file.modified), "owned_by": "gpullm"}
    inputs = ["text", "image"] if await pool.reads_images(model, may_be_stale=True) else ["text"]
    entry["architecture"] = {"input_modalities": inputs}  # as llama-server and OpenRouter have it
    if not model.service:
        return entry
    # Clients read the context's length where vLLM has it, or where llama-server does.
    llm = model.service.llm
    keys = {"n_ctx_train": "context_length", "n_embd": "embedding_length"}
    meta = {name: llm.metadata.get(f"{llm.metadata['general.architecture']}.{key}") for name, key in keys.items()}
    meta |= {"n_ctx": llm.context_length, "n_vocab": len(llm.tokenizer), "size": model.file.size}
    return entry | {"max_model_len": llm.context_length, "meta": meta}


def capability_record(entry: Json) -> Json:
    """Return a `model_record` as it is in llama-server's second list, where its clients look for `multimodal`."""
    capabilities = (
        ["completion", "multimodal"] if "image" in entry["architecture"]["input_modalities"] else ["completion"]
    )
    return {"name": entry["id"], "model": entry["id"], "capabilities": capabilities}
