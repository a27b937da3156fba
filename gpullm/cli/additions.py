"""The options for what is loaded beside a model: adapters, a draft, and a chat template."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from gpullm.cli.reading import either
from gpullm.llm import LLM
from gpullm.models import Adapter
from gpullm.sampling.params import MAX_DRAFT_TOKENS
from gpullm.storage import user_path

_adapter = partial(Option, rich_help_panel="Adapters (each flag is repeatable, and takes a list with commas)")
_draft = partial(Option, rich_help_panel="Speculative decoding")
chat_option = partial(Option, rich_help_panel="Chat template")

Files = list[str] | None


@dataclass(frozen=True)
class Adapting:
    lora: Annotated[Files, _adapter(metavar="FILE", help="A LoRA adapter, as GGUF.")] = None
    lora_scaled: Annotated[Files, _adapter(metavar="FILE:SCALE", help="The same, at another strength than 1.")] = None
    control_vector: Annotated[Files, _adapter(metavar="FILE", help="A control vector, as GGUF.")] = None
    control_vector_scaled: Annotated[Files, _adapter(metavar="FILE:SCALE", help="The same, scaled.")] = None

    def __post_init__(self) -> None:
        for path, _ in self._files():  # so that nobody waits for the model to hear of a slip
            if not path.exists():
                raise ValueError(f"{path}: no such adapter file")

    def load(self, llm: LLM) -> list[Adapter]:
        return [llm.load_adapter(path, scale=scale) for path, scale in self._files()]

    def _files(self) -> Iterator[tuple[Path, float]]:
        for name in _listed(self.lora, self.control_vector):
            yield user_path(name), 1.0
        for setting in _listed(self.lora_scaled, self.control_vector_scaled):
            name, _, scale = setting.rpartition(":")
            try:
                yield user_path(name), float(scale)
            except ValueError:
                raise typer.BadParameter(f"a scaled adapter is FILE:SCALE, as in a.gguf:0.5, not {setting!r}") from None


@dataclass(frozen=True)
class Drafting:
    """For `LLM(draft=...)` and `SamplingParams(draft_tokens=...)`."""

    draft: Annotated[
        str | None,
        _draft(
            "-md",
            "--model-draft",
            "--spec-draft-model",
            metavar="MODEL",
            help="A smaller model that guesses ahead, or lookup to guess from the text so far.",
        ),
    ] = None
    draft_tokens: Annotated[
        int | None,
        _draft(
            "--draft-max",
            "--spec-draft-n-max",
            min=0,
            max=MAX_DRAFT_TOKENS,
            help="The longest guess.",
            show_default="8",
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.draft_tokens and self.draft is None:
            raise typer.BadParameter("--draft-max needs a draft, from -md")


@dataclass(frozen=True)
class Templating:
    chat_template: Annotated[str | None, chat_option(help="A Jinja template, in place of the model's own.")] = None
    chat_template_file: Annotated[Path | None, chat_option(help="The same, from a file.")] = None

    def keywords(self) -> dict[str, Any]:
        """Of `LLM`."""
        text = either(self.chat_template, self.chat_template_file, "--chat-template or --chat-template-file")
        return {"chat_template": text}


def _listed(*options: Files) -> Iterator[str]:
    for text in (text for option in options for text in option or ()):
        is_one_file = Path(text).is_file() or Path(text.rpartition(":")[0]).is_file()  # its name may have a comma
        yield from [text] if is_one_file else text.split(",")
