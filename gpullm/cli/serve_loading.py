"""The loading of a model for `gpullm serve`, with the flags that apply to it. The server may do it at any time."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from gpullm.backends import SharedResources
from gpullm.cli.options import AdapterOptions, RunOptions
from gpullm.cli.serve_flags import EmbeddingOptions
from gpullm.llm import LLM
from gpullm.progress import Progress
from gpullm.sampling import SamplingParams
from gpullm.store import Mmproj, Preset, find_mmproj, named_mmproj

if TYPE_CHECKING:
    from gpullm.server import Defaults, ServedModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class FirstModel:
    """What the flags set for the first model alone.

    Attributes:
        names: What it is served as, or None if no model is named.
        keywords: Arguments of `LLM`.
        overrides: Its metadata overrides.
        lora_scales: Those of the server's `Defaults`, which outlast a reload.
    """

    names: Sequence[str] | None
    keywords: Mapping[str, Any]
    overrides: Mapping[str, Any]
    adapters: AdapterOptions
    lora_scales: list[float]
    draft_tokens: int | None

    @property
    def has_settings(self) -> bool:
        """Whether any flag is given that needs a first model."""
        return any((*self.keywords.values(), self.overrides, self.adapters != AdapterOptions()))

    def with_adapters(self, defaults: "Defaults", llm: LLM) -> "Defaults":
        """Load the adapters, and return the defaults with them and with the draft's length."""
        if self.draft_tokens and not llm.has_draft:
            raise ValueError("--draft-max needs a draft: name one with -md, since the model has no MTP head in use")
        loras = [llm.load_adapter(path) for path, _ in self.adapters.loras()]
        vectors = [llm.load_adapter(path, scale=scale) for path, scale in self.adapters.control_vectors()]
        params = replace(defaults.params, adapters=vectors, draft_tokens=self.draft_tokens)
        return replace(defaults, params=params, loras=loras, lora_scales=self.lora_scales)


@dataclass
class ModelLoader:
    """Loads the models of a `ModelPool`.

    Attributes:
        keywords: The arguments of `LLM` that replace those of `options`, for every model.
        is_bounded: The context is at most a model's trained length, unless RoPE is stretched.
        embedding: The flags that say what kind of model the only one is.
        resources: What the models share. A model that is split among ranks shares nothing.
    """

    options: RunOptions
    keywords: Mapping[str, Any]
    defaults: "Defaults"
    first: FirstModel
    is_bounded: bool
    embedding: EmbeddingOptions | None
    resources: SharedResources | None = None

    def projector(self, served: "ServedModel") -> Mmproj | None:
        """Return the vision projector that a model gets when it is loaded."""
        if served.names == self.first.names and (name := self.first.keywords["mmproj"]):
            return named_mmproj(name)
        return None if self.keywords["mmproj"] is False else find_mmproj(served.file)

    @contextmanager
    def load(self, served: "ServedModel", progress: Progress) -> Iterator[tuple[LLM, "Defaults"]]:
        """Load a model for the length of a `with` block."""
        file, is_first = served.file, served.names == self.first.names
        changes = {**self.keywords, **(self.first.keywords if is_first else {"metadata_overrides": None})}
        if self.is_bounded and changes["context_length"] and not (is_first and self.options.rope()):
            # As `num_ctx`, it is bounded by the model's trained length.
            file = replace(file, preset=Preset(parameters={"num_ctx": changes["context_length"]}).over(file.preset))
            changes["context_length"] = None
        with self.options.load(progress, file, resources=self.resources, **changes) as llm:
            if self.embedding:
                self.embedding.check(llm)
            defaults = replace(self.defaults, params=_with_possible_shift(self.defaults.params, llm, served.name))
            yield llm, self.first.with_adapters(defaults, llm) if is_first else defaults


def _with_possible_shift(params: SamplingParams, llm: LLM, name: str) -> SamplingParams:
    if not params.context_shift or "generate" not in llm.abilities or llm.can_shift:
        return params
    logger.warning("%s cannot shift its context, so its replies end at a full one", name)
    return replace(params, context_shift=False, n_keep=None)
