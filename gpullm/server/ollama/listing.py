"""The routes that describe the server and its models. None loads weights, or reveals where a file lies."""

import hashlib
import json
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Annotated, Any, NamedTuple
from weakref import WeakKeyDictionary

import gguf
import numpy as np
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

import gpullm
from gpullm.errors import Error
from gpullm.files import GgufFile, ProjectorFile
from gpullm.files.header import TensorEntry
from gpullm.preset import PARAMETER_TYPES, Preset
from gpullm.server.bodies import parsed_body
from gpullm.server.description import Description
from gpullm.server.models import ModelsDependency, ServedModel
from gpullm.server.ollama.protocol import NamingBody, Options, timestamp
from gpullm.server.wire import Json, json_response, json_response_in_thread
from gpullm.store import Mmproj

logger = logging.getLogger(__name__)

router = APIRouter()

_API_VERSION = "0.24.0"  # clients choose features by it
_CAPABILITIES = {
    "generate": "completion",
    "images": "vision",
    "tools": "tools",
    "reasoning": "thinking",
    "infill": "insert",
    "embed": "embedding",
}
_FILE_TYPES = {str(mix.value): mix.name.partition("_")[2] for mix in gguf.LlamaFileType}
_NEVER = "9999-01-01T00:00:00Z"
_MAX_SHOWN_ARRAY = 256  # without `verbose`, which also gives the vocabulary

_known_details: WeakKeyDictionary[ServedModel, Json] = WeakKeyDictionary()  # since clients poll the lists


class ShowBody(NamingBody):
    """The body of `/api/show`. The command line sends what its user has set, to see it in the Modelfile."""

    verbose: bool = False
    system: str = ""
    options: Options = Options()


class _Header(NamedTuple):
    """The keys and tensors of a model's file."""

    metadata: Mapping[str, Any]
    tensors: Sequence[TensorEntry]

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors)

    def info(self, verbose: bool) -> Json:
        """Return the keys as `/api/show` has them."""
        keys = {key: _plain(value, verbose) for key, value in self.metadata.items() if "chat_template" not in key}
        return keys | {"general.parameter_count": self.parameter_count}


@router.api_route("/", methods=["GET", "HEAD"])
async def heartbeat() -> Response:
    """Answer the probe with which clients check that the server is up, in the words that some compare."""
    return PlainTextResponse("Ollama is running")


@router.api_route("/api/version", methods=["GET", "HEAD"])
async def version() -> Response:
    """Return the Ollama version that is imitated, and gpullm's own."""
    return json_response({"version": _API_VERSION, "gpullm": gpullm.__version__})


@router.get("/api/status")
async def status() -> Response:
    """Say that no request is passed to Ollama's cloud."""
    return json_response({"cloud": {"disabled": True, "source": "config"}})


@router.api_route("/api/tags", methods=["GET", "HEAD"])
async def tags(models: ModelsDependency) -> Response:
    """List each model under each of its names."""
    served = await models.pool.models()

    def entry(model: ServedModel, name: str) -> Json:
        return _entry(model, name) | {"size": model.file.size, "modified_at": timestamp(model.file.modified)}

    return await json_response_in_thread(lambda: {"models": [entry(x, name) for x in served for name in x.names]})


@router.get("/api/ps")
async def running(models: ModelsDependency) -> Response:
    """List the loaded models with the memory that they have set aside, the last to expire first."""
    states = {}
    for model in sorted(await models.pool.models(), key=lambda model: -model.expires_at):
        if (service := model.service) and not model.unloading:
            shares = service.llm.placement
            states[model] = {
                "size": sum(share.total_bytes for share in shares),
                "size_vram": sum(share.total_bytes for share in shares if share.device.startswith("cuda")),
                "expires_at": timestamp(model.expires_at) if math.isfinite(model.expires_at) else _NEVER,
                "context_length": service.llm.context_length,
            }
    return await json_response_in_thread(lambda: {"models": [_entry(x, x.name) | state for x, state in states.items()]})


@router.post("/api/show")
async def show(models: ModelsDependency, request: Annotated[ShowBody, parsed_body(ShowBody)]) -> Response:
    """Return a model's preset, template, capabilities, metadata and tensors."""
    model = await models.pool.find(request.model or request.name)
    description = await model.describe()
    if await models.pool.reads_images(model):
        description = replace(description, abilities={*description.abilities, "images"})

    def content() -> Json:
        projector = models.pool.projector(model) if "images" in description.abilities else None
        return _shown(model, description, request) | _projector_info(projector, request.verbose)

    return await json_response_in_thread(content)


def _shown(model: ServedModel, description: Description, request: ShowBody) -> Json:
    header = _header(model)
    preset = replace(model.file.preset, adapters=())  # which are paths, and which the model's name implies
    given = request.options.model_dump(exclude_none=True)
    changes = Preset(system=request.system, parameters={name: given[name] for name in PARAMETER_TYPES if name in given})
    texts = {
        "license": preset.license or str(header.metadata.get("general.license", "")),
        "modelfile": changes.over(preset).modelfile(_tagged(model.name)),
        "parameters": _parameter_lines({**preset.parameters, "num_ctx": description.context_length}),
        "template": _template(preset, description),
        "system": request.system or preset.system,
    }
    return {
        **{name: _printable(text) for name, text in texts.items() if text},
        **({"messages": list(map(dict, preset.messages))} if preset.messages else {}),
        "details": _details(header),
        "model_info": header.info(request.verbose),
        "tensors": [{"name": one.name, "type": one.dtype, "shape": one.shape[::-1]} for one in header.tensors],
        "capabilities": [name for ability, name in _CAPABILITIES.items() if ability in description.abilities],
        "modified_at": timestamp(model.file.modified),
    }


def _projector_info(projector: Mmproj | None, verbose: bool) -> Json:
    """Return the field for a vision projector's metadata, if its file is on this machine and can be read."""
    if not (projector and projector.path):
        return {}
    try:
        with closing(ProjectorFile(projector.path)) as file:
            header = _Header(file.metadata, list(file.tensors.values()))
    except (Error, OSError) as error:
        logger.warning("cannot read the vision projector %s: %s", projector.name, error)
        return {}
    return {"projector_info": header.info(verbose)}


def _template(preset: Preset, description: Description) -> str:
    """Return the Go template, or else the Jinja one. Continue offers infill only if it finds `.Suffix` there."""
    source = preset.template or description.chat_template or ""
    comment = "{{/* .Suffix */}}" if preset.template else "{# .Suffix #}"
    return source + comment * ("infill" in description.abilities and ".Suffix" not in source)


def _parameter_lines(parameters: Mapping[str, Any]) -> str:
    lists = {name: value if isinstance(value, tuple) else [value] for name, value in parameters.items()}
    return "\n".join(f"{name:30} {json.dumps(x, ensure_ascii=False)}" for name, each in lists.items() for x in each)


def _entry(model: ServedModel, name: str) -> Json:
    """Return what both lists say. The digest is of the description, since hashing the weights would read them all."""
    if not (details := _known_details.get(model)):
        details = _known_details[model] = _details(_header(model))
    digest = hashlib.sha256(repr((model.name, model.file.size, details)).encode()).hexdigest()
    return {"name": _tagged(name), "model": _tagged(name), "digest": digest, "details": details}


def _header(model: ServedModel) -> _Header:
    """Read a model's header. One that cannot be read is empty, so that it does not keep the others from a list."""
    try:
        with closing(GgufFile(model.file.path)) as file:
            header = _Header(file.metadata, list(file.tensors.values()))
    except (Error, OSError) as error:
        logger.warning("cannot read the file of %s: %s", model.name, error)
        header = _Header({}, [])
    return header._replace(metadata=service.llm.metadata) if (service := model.service) else header


def _details(header: _Header) -> Json:
    metadata, count = header.metadata, header.parameter_count
    family = _printable(str(metadata.get("general.architecture", "")))
    lengths = {name: metadata.get(f"{family}.{name}") for name in ("context_length", "embedding_length")}
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M" if count >= 1e6 else f"{count / 1e3:.0f}K"
    return {
        "parent_model": "",
        "format": "gguf",
        "family": family,
        "families": [family],
        "parameter_size": size,
        "quantization_level": _FILE_TYPES.get(str(metadata.get("general.file_type")), ""),  # which may be of any type
        **{name: length for name, length in lengths.items() if type(length) is int},
    }


def _tagged(name: str) -> str:
    """Return a name as Ollama lists it, which is always with a tag."""
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _plain(value: object, verbose: bool) -> object:
    """Return a metadata value in JSON's types, or None for a long array unless `verbose`."""
    if not isinstance(value, tuple | np.ndarray):
        return _printable(value) if isinstance(value, str) else value
    if len(value) > _MAX_SHOWN_ARRAY and not verbose:
        return None
    return value.tolist() if isinstance(value, np.ndarray) else [_plain(item, verbose) for item in value]


def _printable(text: str) -> str:
    """Replace the invalid bytes of a string, since those in a model file need not be UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="replace")
