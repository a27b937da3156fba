"""Images in prompts: loading the projector when the first one comes, and turning each into its tokens."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gpullm.arguments import require_unicode
from gpullm.chat.images import IMAGE_MARK, image_mark
from gpullm.config import EngineConfig
from gpullm.engine.engine import Engine
from gpullm.errors import ContextOverflowError, ModelError, UnsupportedError
from gpullm.files import ProjectorFile, weights_digest
from gpullm.files.mmproj_choice import text_only_reason
from gpullm.images import InputImage
from gpullm.kv_cache.images import ImageSpan, ImageToken
from gpullm.models import Model
from gpullm.progress import Progress
from gpullm.tokenizers import Tokenizer
from gpullm.tokenizers.tokenizer import encode_sealed, sealed
from gpullm.vision import Projector, load_projector

_LEAST_TOKEN_LIMIT = 1 << 18  # on a prompt's images, so that one which is somewhat too long can still be counted


@contextmanager
def opened_projector(
    path: Path, model: Model, tokenizer: Tokenizer, config: EngineConfig, progress: Progress
) -> Iterator[Projector]:
    """Yield the projector in a file, checked against the text model. Its weights can be read within the block."""
    with closing(ProjectorFile(path, is_mapped=config.mmap)) as file:
        try:
            projector = load_projector(file, model, config.image_max_tokens)
            projector.graph(projector.tile_tokens[-1])
            for text in projector.special_tokens:
                if len(tokenizer.encode(text, add_special=False, continues=True)) != 1:
                    raise ModelError(f"this projector needs the special token {text}, which the text model lacks")
        except (ModelError, UnsupportedError) as error:
            raise type(error)(f"{path}: {error}") from None
        projector.digest = weights_digest(file, progress)
        yield projector


class ImageText(NamedTuple):
    """A plain prompt with an image between each two of its texts. As in any plain prompt, control tokens count."""

    texts: Sequence[str]
    images: Sequence[InputImage]


class ImagePrompts:
    """Tokenizes the prompts that have images. Thread-safe."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        config: EngineConfig,
        progress: Progress,
        find: Callable[[], Callable[[Progress], Path] | None],
    ) -> None:
        """Load nothing yet. `find` gives the function that fetches the projector's file, if the model has one."""
        self._engine, self._tokenizer, self._config, self._progress = engine, tokenizer, config, progress
        self._find, self._lock = find, threading.Lock()

    @property
    def has_projector(self) -> bool:
        """Whether the model has a projector, loaded or not."""
        return self._engine.projector is not None or self._is_found

    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image, with its control tokens sealed."""
        return sealed(self._tokenizer, self._projector().placeholder)

    def shown(self, text: str) -> str:
        """Return a rendered chat with the template's placeholder for each image's mark."""
        return IMAGE_MARK.sub(lambda mark: self.placeholder, text)

    def marked(self, prompt: ImageText) -> str:
        """Return a plain prompt in the form of a rendered chat."""
        require_unicode("the prompt", "".join(prompt.texts))
        first, *others = (sealed(self._tokenizer, text) for text in prompt.texts)
        return first + "".join(image_mark(number) + text for number, text in enumerate(others))

    def encode(self, text: str, images: Sequence[InputImage]) -> list[int]:
        """Return the tokens of a rendered chat, with those of an image for each mark."""
        spans: list[ImageSpan] = []
        model, context = self._engine.runner.model, self._engine.runner.kv.context_length

        def expanded(mark: re.Match[str]) -> str:
            projector, image = self._projector(), images[int(mark[1])]
            layout, is_causal = projector.layout(*image.size), not model.has_non_causal_images
            for tile, grid in enumerate(layout.tiles):
                spans.append(ImageSpan(image, tile, projector.identity, *grid, is_causal, model.has_mrope))
            return sealed(self._tokenizer, layout.text)

        text = IMAGE_MARK.sub(expanded, text)
        # A small file may have thousands of tokens, and each is an object.
        if (count := sum(map(len, spans))) > max(2 * context, _LEAST_TOKEN_LIMIT):
            raise ContextOverflowError(f"the images have {count:,} tokens, and the context is {context}")
        return encode_sealed(self._tokenizer, text, [token for span in spans for token in span.tokens()])

    def check(self, tokens: Sequence[int]) -> None:
        """Raise unless the image tokens among a caller's ids are this model's, and no tile has lost any."""
        identity, due, span = self._projector().identity, 0, None
        for token in (token for token in tokens if isinstance(token, ImageToken)):
            if token.span.encoder != identity:
                raise ValueError("the prompt has the tokens of an image that another model has tokenized")
            if token.index != due or (due and token.span is not span):
                due = -1
                break
            span, due = token.span, (due + 1) % len(token.span)
        if due:
            raise ValueError("the prompt has only a part of an image's tokens; keep all of them, or none")

    @cached_property
    def _is_found(self) -> bool:
        return self._find() is not None

    def _projector(self) -> Projector:
        with self._lock:
            if not self._engine.projector:
                self._engine.require_usable()
                if not (fetch := self._find()):
                    raise UnsupportedError(self._refusal())
                model, path = self._engine.runner.model, fetch(self._progress)
                with opened_projector(path, model, self._tokenizer, self._config, self._progress) as projector:
                    self._engine.load_projector(projector, locks=self._config.mlock)
        assert self._engine.projector
        return self._engine.projector

    def _refusal(self) -> str:
        if reason := text_only_reason(self._engine.runner.model.metadata):
            return f"this model cannot read images: {reason}"
        if self._config.mmproj is False:
            return "this model cannot read images, since it was loaded without its vision projector"
        return "this model cannot read images: no vision projector was found for it; if it has one, name it as mmproj"
