"""What a model is and can do, which clients ask before they use it. Answering loads no weights."""

from collections.abc import Mapping, Set
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, Self

from gpullm.backends.reference import ReferenceBackend
from gpullm.chat import ChatTemplate, ReplyFormat, stored_templates
from gpullm.chat.reply import chat_abilities
from gpullm.config import EngineConfig
from gpullm.engine.footprint import Footprint, abilities
from gpullm.files import ModelFile
from gpullm.files.mmproj_choice import text_only_reason
from gpullm.llm import LLM
from gpullm.models import load_model
from gpullm.store import LocalModel
from gpullm.tokenizers import Tokenizer

_INFILL_TOKENS = {"fim_prefix", "fim_suffix", "fim_middle"}


@dataclass(frozen=True)
class Description:
    """A model's abilities and sizes. It is small, so the server keeps it while the model is not loaded.

    Attributes:
        abilities: Those of `LLM.abilities` and `LLM.chat_abilities`, and `"infill"`. Any decoder can embed, but
            `"embed"` is here only for a model that was trained to.
        context_length: What it had when it was last loaded, or else what it will get if memory allows.
        chat_template: The source of its chat template, if it has one.
        text_only_reason: Why no projector could make it read images, or None if one could.
    """

    abilities: Set[str]
    context_length: int
    chat_template: str | None
    text_only_reason: str | None

    @classmethod
    def of_loaded(cls, llm: LLM) -> Self:
        """Describe a loaded model. This renders a sample conversation."""
        able = _abilities(llm.abilities, llm.chat_abilities, llm.metadata, llm.tokenizer)
        return cls(able, llm.context_length, llm.chat_template, text_only_reason(llm.metadata))

    @classmethod
    def of_file(cls, model: LocalModel, context_length: int) -> Self:
        """Describe a model from its file, by tracing it. This raises if gpullm cannot run it.

        `context_length` is what the server will ask for, or 0 for the model's own.
        """
        with closing(ModelFile(model.path)) as file:
            footprint = Footprint(load_model(file), EngineConfig(), ReferenceBackend())
        tokenizer, sources = Tokenizer(file.metadata), model.preset.chat_templates(stored_templates(file.metadata))
        with ExitStack() as sandboxes:
            templates = [sandboxes.enter_context(closing(ChatTemplate(source, tokenizer))) for source in sources]
            in_chats = chat_abilities([ReplyFormat(one, tokenizer) for one in templates])
        able = _abilities(abilities(footprint.tasks), in_chats, file.metadata, tokenizer)
        context = min(context_length or model.preset.parameters.get("num_ctx", 0), footprint.trained_context)
        context = context if context > 0 else footprint.context
        return cls(able, context, next(iter(sources), None), text_only_reason(file.metadata))


def _abilities(tasks: Set[str], in_chats: Set[str], metadata: Mapping[str, Any], tokenizer: Tokenizer) -> Set[str]:
    if "generate" not in tasks:
        return tasks
    others = {
        "embed": any(key.endswith(".pooling_type") for key in metadata),
        "infill": tokenizer.special_tokens.keys() >= _INFILL_TOKENS,
    }
    return (tasks - {"embed"}) | in_chats | {name for name, is_able in others.items() if is_able}
