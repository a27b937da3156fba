"""Ollama's store of models, which gpullm only reads.

`manifests/HOST/NAMESPACE/MODEL/TAG` is a JSON list of layers, each of which is the file `blobs/sha256-DIGEST`.
"""

import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpullm.errors import ModelError, UnsupportedError
from gpullm.preset import Preset
from gpullm.storage import user_path
from gpullm.store.local_model import LocalModel, describe
from gpullm.store.modelfile import MAX_BYTES, ROLES

logger = logging.getLogger(__name__)

_SERVICE_STORE = "/usr/share/ollama/.ollama/models"
_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_NAME = re.compile(
    r"(((https?://)?(?P<host>\w[\w.:-]{0,349})/)?(?P<namespace>\w[\w-]{0,79})/)?"
    r"(?P<model>\w[\w.-]{0,79})(:(?P<tag>\w[\w.-]{0,79}))?",
    re.ASCII,
)
_DIGEST = re.compile("sha256[:-]([0-9a-fA-F]{64})")
_LAYER = "application/vnd.ollama.image."


def is_name(text: str) -> bool:
    """Return whether a text has the form of Ollama's names, `[[host/]namespace/]model[:tag]`."""
    return bool(_NAME.fullmatch(text))


def find(name: str) -> LocalModel | None:
    """Return the model of this name, in which case does not matter, or None if Ollama has none."""
    if not (parts := _NAME.fullmatch(name.lower())):
        return None
    wanted = parts["host"] or _HOST, parts["namespace"] or _NAMESPACE, parts["model"], parts["tag"] or _TAG
    return next((_read(manifest) for manifest in _manifests() if _key(manifest) == wanted), None)


def models() -> Iterator[LocalModel]:
    """Yield each model that has GGUF weights and can be read."""
    seen = set()
    for manifest in _manifests():
        if _key(manifest) not in seen and is_name("{}/{}/{}:{}".format(*_key(manifest))):
            seen.add(_key(manifest))
            try:
                yield _read(manifest)
            except (ModelError, UnsupportedError) as error:
                logger.debug("not listed: %s", error)


def full_name(name: str) -> str:
    """Return a listed name of the form `namespace/model:tag` with its host, which no hub name has."""
    return f"{_HOST}/{name}"


def _manifests() -> Iterator[Path]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    for store in [chosen] if chosen else ["~/.ollama/models", _SERVICE_STORE]:
        try:
            yield from sorted((user_path(store) / "manifests").glob("*/*/*/*"))
        except OSError as error:
            logger.debug("Ollama's store in %s cannot be read: %s", store, error)


def _key(manifest: Path) -> tuple[str, ...]:
    return tuple(part.lower() for part in manifest.parts[-4:])


def _read(manifest: Path) -> LocalModel:
    host, namespace, model, tag = manifest.parts[-4:]
    prefix = f"{host}/{namespace}/" if host != _HOST else f"{namespace}/" if namespace != _NAMESPACE else ""
    name, blobs = f"{prefix}{model}:{tag}", manifest.parents[4] / "blobs"
    try:
        listing, layers = json.loads(_text(manifest)), defaultdict(list)
        for layer in listing["layers"] or ():
            layers[layer["mediaType"].removeprefix(_LAYER)].append(_blob(blobs, layer))
        config = json.loads(_text(_blob(blobs, listing["config"]))) if listing["config"]["digest"] else {}
        if not layers["model"] or config.get("model_format", "") not in ("", "gguf"):
            kind = "runs on another server" if config.get("remote_host") else "has no GGUF file"
            raise UnsupportedError(f"Ollama's {name} {kind}")
        projector = next(iter(layers["projector"]), None)
        found = describe(name, layers["model"][-1], "ollama", manifest, projector)
        return replace(found, preset=_preset(layers, config), mmproj=projector)
    except OSError as error:
        raise ModelError(f"Ollama's {name}: cannot read {error.filename}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(f"Ollama's {name} is damaged ({type(error).__name__}: {error}); see {manifest}") from None


def _preset(layers: dict[str, list[Path]], config: dict[str, Any]) -> Preset:
    def last(*kinds: str) -> str:
        return next((_text(layers[kind][-1]) for kind in kinds if layers[kind]), "")

    parameters: dict[str, Any] = {}
    for path in layers["params"]:
        parameters |= json.loads(_text(path)) or {}
    messages = [{"role": one["role"], "content": one["content"]} for one in json.loads(last("messages") or "[]") or ()]
    if not all(one["role"] in ROLES and isinstance(one["content"], str) for one in messages):
        raise ValueError("a message has a wrong role, or no text")
    return Preset(
        system=last("system"),
        messages=tuple(messages),
        parameters={name: value for name, value in parameters.items() if value is not None},
        adapters=tuple(layers["adapter"]),
        template=last("template", "prompt"),
        renderer=str(config.get("renderer", "")),
        license="\n".join(map(_text, layers["license"])),
    )


def _blob(blobs: Path, layer: dict[str, str]) -> Path:
    if not (digest := _DIGEST.fullmatch(layer["digest"])):
        raise ValueError(f"{layer['digest']!r:.100} is not a digest")
    return blobs / f"sha256-{digest[1]}"


def _text(path: Path) -> str:
    with path.open("rb") as file:
        if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError(f"{path.name} is larger than {MAX_BYTES >> 20} MiB")
    return data.decode(errors="replace")
