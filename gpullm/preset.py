"""`Preset`: what a Modelfile, or a model in Ollama's store, sets beside its weights."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from gpullm.chat import Chat
from gpullm.config import EngineConfig
from gpullm.errors import UnsupportedError
from gpullm.models import Model
from gpullm.records import changed_fields, short_repr
from gpullm.sampling import SamplingParams

logger = logging.getLogger(__name__)

_NO_TEMPLATE = re.compile(r"\s*(\{\{\s*\.Prompt\s*\}\}\s*)?")  # `ollama show` prints this for a model that has none
_SAMPLERS = {
    **dict.fromkeys(("top_k", "repeat_last_n"), int),
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p"), float),
    **dict.fromkeys(("repeat_penalty", "presence_penalty", "frequency_penalty"), float),
}
PARAMETER_TYPES = _SAMPLERS | dict.fromkeys(("seed", "num_predict", "num_keep", "num_ctx"), int) | {"stop": tuple}
"""The parameters that take effect, under Ollama's names."""


@dataclass(frozen=True, kw_only=True)
class Preset:
    """A model's own defaults, which apply wherever a caller sets nothing. One that sets nothing is false.

    Attributes:
        system: The system prompt of a chat that does not begin with one.
        messages: Turns that precede each chat's own, each with a `role` and a `content`.
        parameters: Values under Ollama's names, such as `temperature`, `stop`, `num_predict` and `num_ctx`.
        adapters: The paths or hub names of the adapters that every request runs with.
        template: The chat template, in Go's syntax.
        renderer: The name of the code with which Ollama renders chats, in place of `template`.
        license: The text of the model's licences.
    """

    system: str = ""
    messages: tuple[Mapping[str, str], ...] = ()
    parameters: Mapping[str, Any] = field(default_factory=dict)
    adapters: tuple[Path | str, ...] = ()
    template: str = ""
    renderer: str = ""
    license: str = ""

    def __post_init__(self) -> None:
        parameters = {name: _checked(name, value) for name, value in self.parameters.items()}
        object.__setattr__(self, "parameters", MappingProxyType(parameters))
        object.__setattr__(self, "messages", tuple(MappingProxyType(dict(one)) for one in self.messages))
        SamplingParams(**self.sampler_defaults(), **self._request_defaults())  # which checks their ranges

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __repr__(self) -> str:
        return short_repr(self, **changed_fields(self))

    def modelfile(self, from_name: str) -> str:
        """Return the text of a Modelfile that sets all this for the model `from_name`."""
        lines = [("FROM", from_name), *(("ADAPTER", str(path)) for path in self.adapters)]
        texts = {"TEMPLATE": self.template, "SYSTEM": self.system, "RENDERER": self.renderer}
        lines += [(instruction, text) for instruction, text in texts.items() if text]
        for name, value in self.parameters.items():
            values = value if isinstance(value, tuple) else [value]
            lines += [(f"PARAMETER {name}", str(one).lower() if isinstance(one, bool) else str(one)) for one in values]
        lines += [("LICENSE", self.license)] * bool(self.license)
        lines += [(f"MESSAGE {message['role']}", message["content"]) for message in self.messages]
        return "".join(f"{instruction} {_quoted(text)}\n" for instruction, text in lines)

    def over(self, base: "Preset") -> "Preset":
        """Return `base` with what this one sets in place of its own. Adapters add up."""
        own = {name: value for name, value in vars(self).items() if value}
        own |= {"parameters": {**base.parameters, **self.parameters}, "adapters": base.adapters + self.adapters}
        return replace(base, **own)

    def chat_templates(self, stored: list[str]) -> list[str]:
        """Return the Jinja templates to use in place of the file's. The last is for chats with tools.

        Ollama runs `template`, so that is translated. The file's own has the tools, if it mentions them.
        """
        if self.renderer or not self.template or (stored and _NO_TEMPLATE.fullmatch(self.template)):
            return stored
        from gpullm.chat.go_template import to_jinja

        try:
            return [to_jinja(self.template), *(source for source in stored[-1:] if "tools" in source)]
        except UnsupportedError as error:
            outcome = "the model file's own template is used" if stored else "chats need a Jinja chat_template"
            logger.warning("the model's TEMPLATE cannot be translated from Go, since %s, so %s", error, outcome)
            return stored

    def sampler_defaults(self) -> dict[str, Any]:
        """Return the samplers' parameters, which replace the defaults in the model's file."""
        return {name: value for name, value in self.parameters.items() if name in _SAMPLERS}

    def under_config(self, config: EngineConfig, model: Model) -> EngineConfig:
        """Return a config with `num_ctx`, unless it has a length. As in Ollama, the trained length bounds that."""
        if config.context_length or (wanted := self.parameters.get("num_ctx", 0)) < 1:
            return config
        bounds = model.trained_context, model.longest_context, config.cache_tokens
        return replace(config, context_length=min([wanted, *filter(None, bounds)]))

    def under_params(self, params: SamplingParams) -> SamplingParams:
        """Return a request's parameters, with this preset's stops, seed and lengths where it has none."""
        defaults = self._request_defaults()
        if params.context_shift and "num_keep" in self.parameters:
            defaults["n_keep"] = max(-1, self.parameters["num_keep"])
        unset = {name: value for name, value in defaults.items() if getattr(params, name) in (None, ())}
        return replace(params, **unset) if unset else params

    def under_chat(self, chat: Chat) -> Chat:
        """Return a chat with this preset's messages first, after its own system prompt or else this one's."""
        has_system = chat.messages[0]["role"] == "system"
        system = [{"role": "system", "content": self.system}] if self.system and not has_system else []
        if not system and not self.messages:
            return chat
        return replace(
            chat, messages=[*system, *chat.messages[:has_system], *self.messages, *chat.messages[has_system:]]
        )

    def _request_defaults(self) -> dict[str, Any]:
        defaults = {"stop": self.parameters["stop"]} if "stop" in self.parameters else {}
        if self.parameters.get("seed", -1) >= 0:
            defaults["seed"] = self.parameters["seed"]
        if self.parameters.get("num_predict", 0) > 0:
            defaults["max_tokens"] = self.parameters["num_predict"]
        return defaults


def _checked(name: str, value: Any) -> Any:
    """Return a parameter's value as its type. JSON does not tell 1 from 1.0."""
    kind = PARAMETER_TYPES.get(name)
    if kind in (int, float):
        if type(value) not in (int, float) or (kind is int and value % 1):
            raise ValueError(f"{name} must be {'a whole' if kind is int else 'a'} number, not {value!r}")
        return kind(value)
    return tuple(value) if isinstance(value, list) else value


def _quoted(text: str) -> str:
    """Quote a value if it needs it. The format has no escapes, so three quotes that end an inner line become `'''`."""
    if text and text == text.strip() and not re.search(r'^"|[\r\n]', text):
        return text
    return '"""' + re.sub(r'"""(?=[^\S\r\n]*[\r\n])', "'''", text) + '"""'
