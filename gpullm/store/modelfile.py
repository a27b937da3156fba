"""Reading a Modelfile: Ollama's text format for a model's source and its defaults."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gpullm.conversion.adapters import find_adapter
from gpullm.errors import ModelError
from gpullm.preset import PARAMETER_TYPES, Preset
from gpullm.storage import user_path

logger = logging.getLogger(__name__)

MAX_BYTES = 16 << 20
ROLES = "system", "user", "assistant"

_SNIFFED_BYTES = 1 << 16
_MAX_NAME = 4096  # as for a path on Linux
_INSTRUCTIONS = (
    *("FROM", "SYSTEM", "PARAMETER", "MESSAGE", "ADAPTER", "TEMPLATE"),
    *("LICENSE", "RENDERER", "PARSER", "REQUIRES", "DRAFT"),
)
# Ollama takes these too, or once did. They are kept in the preset, and have no effect.
_OTHER_PARAMETERS = (
    *("num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap", "draft_num_predict"),
    *("mirostat", "mirostat_tau", "mirostat_eta", "tfs_z", "penalize_newline"),
    *("numa", "num_gqa", "low_vram", "f16_kv", "logits_all", "vocab_only", "use_mlock"),
)
_WORD = re.compile(r"(\S*)\s*(.*)", re.DOTALL)


class Modelfile(NamedTuple):
    """A parsed Modelfile."""

    sources: list[str]  # the value of each FROM: a model's, and perhaps a vision projector's
    preset: Preset


class _Instruction(NamedTuple):
    line: int
    name: str
    key: str  # a parameter's name, or a message's role
    value: str


def is_modelfile(path: Path) -> bool:
    """Return whether a file is meant as a Modelfile, by its name or by its first instruction."""
    if path.suffix == ".gguf" or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            start = file.read(_SNIFFED_BYTES)
    except OSError:
        return False
    text = start.decode(json.detect_encoding(start[:3]), "replace")
    first = next((words[0] for line in text.splitlines() if (words := line.split()) and words[0][0] != "#"), "")
    return first.upper() in _INSTRUCTIONS or ("modelfile" in path.name.lower() and not start.startswith(b"GGUF"))


def read(path: Path) -> Modelfile:
    """Parse a Modelfile. Raises `ModelError` with the line of a mistake."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"a Modelfile may have at most {MAX_BYTES >> 20} MiB")
        return _parse(_decoded(data), path)
    except ValueError as error:
        raise ModelError(f"{path}: {error}") from None
    except OSError as error:  # of this file, or of an adapter's
        raise ModelError(f"{path}: cannot read {error.filename or path}: {error.strerror}") from None


def _decoded(data: bytes) -> str:
    # Three bytes hold a BOM. Given four, `detect_encoding` would also guess at UTF-32, and at UTF-16 without a BOM.
    try:
        if "\0" not in (text := data.decode(json.detect_encoding(data[:3]))):
            return text
    except UnicodeDecodeError:
        pass
    raise ValueError("it is neither UTF-8 nor UTF-16 with a BOM; save it as UTF-8")


def _parse(text: str, path: Path) -> Modelfile:
    values: dict[str, list[str]] = defaultdict(list)
    parameters: dict[str, Any] = {}
    messages, adapters = [], []
    for line, name, key, value in _instructions(text):
        values[name].append(value)
        if name in ("FROM", "ADAPTER") and (not 0 < len(value) <= _MAX_NAME or "\n" in value):
            raise ValueError(f"line {line}: {name} takes one line of 1 to {_MAX_NAME:,} characters, not {value!r:.80}")
        if name == "MESSAGE":
            if key not in ROLES:
                raise ValueError(f"line {line}: a MESSAGE's role is one of {', '.join(ROLES)}, not {key!r:.80}")
            messages.append({"role": key, "content": value})
        elif name == "PARAMETER" and key == "stop":
            parameters.setdefault(key, []).append(value)
        elif name == "PARAMETER":
            parameters[key] = _parameter(line, key, value)
        elif name == "ADAPTER":
            if not (adapter := find_adapter(value, path.parent.absolute())):
                raise ValueError(f"line {line}: {path.parent / user_path(value)}: no such adapter file")
            adapters.append(adapter)
    if not values["FROM"]:
        raise ValueError("it has no FROM line, which names the model")
    if values["DRAFT"]:
        logger.warning("%s: DRAFT has no effect; give a draft model with -md, or as draft=", path)
    last = {name: found[-1] for name, found in values.items() if found}
    preset = Preset(
        system=last.get("SYSTEM", ""),
        messages=tuple(messages),
        parameters=parameters,
        adapters=tuple(adapters),
        template=last.get("TEMPLATE", ""),
        renderer=last.get("RENDERER", ""),
        license="\n".join(values["LICENSE"]),
    )
    return Modelfile(values["FROM"], preset)


def _instructions(text: str) -> Iterator[_Instruction]:
    """Yield each instruction. A value that opens with one or three quotes runs until a line ends with as many."""
    lines = enumerate(re.split("\r\n|\r|\n", text), start=1)
    for number, line in lines:
        word, rest = _first_word(line.lstrip())
        if not word or word.startswith("#"):
            continue
        if (name := word.upper()) not in _INSTRUCTIONS:
            raise ValueError(f"line {number}: {word!r:.80} is not one of {', '.join(_INSTRUCTIONS)}")
        key, rest = _first_word(rest) if name in ("PARAMETER", "MESSAGE") else ("", rest)
        if not rest.strip():
            raise ValueError(f"line {number}: {f'{name} {key}'.strip():.80} has no value")
        quote = '"""' if rest.startswith('"""') else '"' if rest.startswith('"') else ""
        pieces = [rest.removeprefix(quote)]
        while not pieces[-1].rstrip().endswith(quote):
            if not (following := next(lines, None)):
                raise ValueError(f"line {number}: the {quote} that opens this {name} is never closed at a line's end")
            pieces.append(following[1])
        yield _Instruction(number, name, key, "\n".join(pieces).rstrip().removesuffix(quote))


def _first_word(text: str) -> tuple[str, str]:
    parts = _WORD.fullmatch(text)
    assert parts
    return parts[1], parts[2]


def _parameter(line: int, name: str, text: str) -> object:
    if not (kind := PARAMETER_TYPES.get(name)):
        if name not in _OTHER_PARAMETERS:
            raise ValueError(f"line {line}: there is no parameter {name!r:.80}; there are {', '.join(PARAMETER_TYPES)}")
        return int(text) if re.fullmatch("-?[0-9]{1,18}", text) else text
    try:
        return kind(text)
    except ValueError:
        raise ValueError(
            f"line {line}: {name} takes {'a whole' if kind is int else 'a'} number, not {text!r:.80}"
        ) from None
