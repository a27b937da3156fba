"""Input processing: from what a caller passes to a request, with every check made before the engine hears of it."""

import hashlib
import itertools
import json
import logging
import sys
import weakref
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import fields
from functools import cache, partial

import numpy as np

from gpullm.chat import Chat, ChatTemplate, ReasoningBudget, ReplyFormat, ReplyParser
from gpullm.chat.images import with_image_marks
from gpullm.constraints import Constraint, Constraints
from gpullm.engine.attempts import Attempt, Attempts
from gpullm.engine.context_extension import ContextShift, FixedContext, SelfExtend
from gpullm.engine.engine import Engine
from gpullm.engine.generation import Generation
from gpullm.engine.image_prompts import ImagePrompts, ImageText
from gpullm.engine.output import OutputProcessor, Stopwatch
from gpullm.engine.request import RequestContext
from gpullm.engine.results import Chunk, Completion
from gpullm.engine.tasks import Recomputation
from gpullm.errors import ContextOverflowError, UnsupportedError
from gpullm.files import GgufFile
from gpullm.kv_cache import SequenceState
from gpullm.kv_cache.images import ImageToken, has_images, is_embedding
from gpullm.models import Adapter, AdapterWeights, ScaledAdapter
from gpullm.models.adapters import original_of
from gpullm.preset import Preset
from gpullm.sampling import SamplerFactory, SamplingParams
from gpullm.sampling.params import DEFAULT_SELF_EXTEND_WIDTH
from gpullm.tokenizers import Infill, Tokenizer, token_array
from gpullm.tokenizers.sealing import unsealed

logger = logging.getLogger(__name__)

Prompt = str | Chat | Infill | Iterable[int]

_FEWEST_CHARACTERS = 1 << 16
_CHARACTERS_FOR_A_TOKEN = 8  # more than a usual text has, so one that fits is not tokenized twice


class ChatTokens(list[int]):
    """The ids of a chat's prompt, which may have been cut or added to. The reply is parsed as one to `chat`."""

    def __init__(self, tokens: Iterable[int], chat: Chat, text: str) -> None:
        super().__init__(tokens)
        self.chat, self.text = chat, text


class InputProcessor:
    """Renders, tokenizes and checks prompts, and makes requests of them. Thread-safe."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        samplers: SamplerFactory,
        templates: Sequence[ChatTemplate],
        preset: Preset,
        images: ImagePrompts,
        load_seconds: float,
    ) -> None:
        """Make a model's processor. The last of the `templates` is for chats with tools, and the first for others."""
        self.templates, self.preset, self.images = templates, preset, images
        self.engine, self.tokenizer, self._samplers = engine, tokenizer, samplers
        self._constraints = Constraints(tokenizer)
        self.replies = {template: ReplyFormat(template, tokenizer) for template in templates}
        self._load_seconds, self._warn_once = load_seconds, cache(logger.warning)
        self._adapters: weakref.WeakKeyDictionary[Adapter, AdapterWeights] = weakref.WeakKeyDictionary()
        self.preset_adapters: list[Adapter] = []  # which every request has beside its own

    def add_adapter(self, adapter: Adapter, file: GgufFile) -> Adapter:
        """Load an adapter's weights from a file, and close that. They are freed again when the adapter is dropped."""
        runner = self.engine.runner
        with closing(file):
            weights = AdapterWeights(file, runner.model.architecture)
            self.engine.call(partial(runner.add_adapter, weights))
        self._adapters[adapter] = weights
        weakref.finalize(adapter, self.engine.loop.post, partial(runner.remove_adapter, weights))
        return adapter

    def context(self, adapters: Sequence[Adapter] = ()) -> RequestContext:
        """Return what a request with these adapters runs on."""
        if stranger := next((one for one in adapters if original_of(one) not in self._adapters), None):
            raise ValueError(f"the adapter {stranger.name} was not loaded by this model")
        adapters = [*self.preset_adapters, *adapters]
        # Their changes are summed in one order, whichever they are given in.
        scaled = sorted((ScaledAdapter(self._adapters[original_of(x)], x.scale) for x in adapters), key=lambda x: x.key)
        runner = self.engine.runner
        return RequestContext(
            runner.model, runner.kv, runner.is_batch_invariant, runner.batch_tokens, tuple(scaled), frozenset(adapters)
        )

    def identity(self, adapters: Sequence[Adapter]) -> dict[str, str]:
        """Return a hash of each part of the model. Batch jobs store these, so they must never change."""
        model, preset = self.engine.runner.model, self.preset
        scaled = sorted(f"{one.fingerprint} {one.weights.digest}" for one in self.context(adapters).adapters)
        contents = {
            "weights": [model.fingerprint, model.digest],
            "metadata": dict(model.metadata),
            "adapters": scaled,
            "chat template": [template.source for template in self.templates],
            "Modelfile": [preset.system, list(map(dict, preset.messages)), dict(preset.parameters)],
        }
        texts = {
            name: json.dumps(content, sort_keys=True, default=lambda x: np.asarray(x).tolist())
            for name, content in contents.items()
        }
        return {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()}

    def template(self, chat: Chat) -> ChatTemplate:
        """Return the template for a chat."""
        if self.engine.loop.is_closed:  # or its process would start again
            raise self.engine.loop.refusal()
        if not self.templates:
            raise UnsupportedError("this model has no chat template; give one as chat_template, or use a plain prompt")
        return self.templates[-1 if chat.tools else 0]

    def shown(self, chat: Chat) -> str:
        """Return a chat's prompt as text to look at."""
        return self._shown(self._render(chat))

    def tokens(self, prompt: Prompt, earlier: Sequence[int] = ()) -> list[int]:
        """Return the ids of a prompt that follows the `earlier` ones."""
        if isinstance(prompt, Chat):
            return self.images.encode(self._render(prompt), prompt.images)
        if isinstance(prompt, str | Infill):
            continues = bool(earlier) and (is_embedding(earlier[-1]) or self.tokenizer.token_bytes(earlier[-1]) != b"")
            return self.tokenizer.encode(prompt, add_special=not earlier, continues=continues)
        return self.checked_ids(prompt, len(self.tokenizer))

    def checked_ids(self, ids: Iterable[int], vocabulary: int) -> list[int]:
        """Validate a caller's ids, which may include the tokens that `tokens` has given for an image."""
        if not (isinstance(ids, list | tuple) and ImageToken in set(map(type, ids))):
            return list(token_array(ids, vocabulary).tolist())
        self.images.check(ids)
        texts = token_array([0 if isinstance(one, ImageToken) else one for one in ids], vocabulary).tolist()
        return [one if isinstance(one, ImageToken) else text for one, text in zip(ids, texts, strict=True)]

    def prepared(self, prompt: Prompt | ImageText, earlier: Sequence[int] = (), *, must_fit: bool) -> list[int]:
        """Return `tokens`, as `ChatTokens` for a chat. With `must_fit`, a huge prompt is refused early."""
        if isinstance(prompt, ChatTokens):
            return ChatTokens(self.tokens(prompt), prompt.chat, prompt.text)
        if not isinstance(prompt, Chat | ImageText):
            if must_fit:
                self._refuse_huge(prompt)
            return self.tokens(prompt, earlier)
        text = self._render(prompt) if isinstance(prompt, Chat) else self.images.marked(prompt)
        shown = self._shown(text)
        if must_fit:
            self._refuse_huge(shown)
        tokens = self.images.encode(text, prompt.images)
        return ChatTokens(tokens, prompt, shown) if isinstance(prompt, Chat) else tokens

    def require_logits(self) -> None:
        """Raise unless the model is usable, and predicts tokens."""
        self.engine.require_usable()
        if "logits" not in (runner := self.engine.runner).tasks:
            uses = "embed or rerank" if "scores" in runner.tasks else "embed"
            raise UnsupportedError(
                f"this {runner.model.architecture} is an encoder, and predicts no tokens; use {uses}"
            )

    def catch_up(self, sequence: SequenceState, context: RequestContext, length: int) -> None:
        """Bring back a caller's sequence's windows and states at this length, from a checkpoint if need be."""
        kv = self.engine.runner.kv

        def rewind() -> int:
            kv.require_rewind(sequence, length)
            return kv.rewind(sequence, length)

        if not kv.is_at(sequence, length) and (start := self.engine.call(rewind)) < length:
            self.engine.run([Recomputation(context, sequence, start, length)])

    def generation(
        self,
        prompt: Prompt,
        params: SamplingParams,
        borrowed: SequenceState | None = None,
        *,
        is_streamed: bool = False,
    ) -> Generation:
        """Return the request that continues a prompt, on a sequence of its own or on a caller's."""
        self.require_logits()
        params, earlier = self.preset.under_params(params), [] if borrowed is None else borrowed.tokens
        tokens, reply = self._begin(prompt, earlier, must_fit=not params.context_shift)
        history = earlier + tokens
        if not history or is_embedding(history[-1]):
            raise ValueError("the prompt has no tokens" + ", and the sequence ends in an embedding" * bool(history))
        # Penalties are about what the decoder has said, and not what an encoder read.
        said, start = history[borrowed.encoder_length :] if borrowed else history, self.engine.runner.model.start_token
        if start is not None and not earlier:
            history, said = [*history, start], [start]
        if params.draft_tokens and not self.engine.has_drafter:
            raise ValueError(
                "draft_tokens (--draft-max) needs a draft: load the model with one, unless it has an MTP head"
            )
        extension = self._extension(params, history, [] if borrowed is None else borrowed.positions)
        room = extension.context_length - len(history)
        # An edit within a prompt could cut an image, so the context shifts only after one that has any.
        if params.context_shift and (room > 0 or not has_images(tokens)):
            room = sys.maxsize
        if room < 1:
            raise ContextOverflowError(
                f"the prompt has {len(history)} tokens, which leaves no room in the context of {len(history) + room}"
            )
        limit = room if params.max_tokens is None else min(room, params.max_tokens)
        constraint, known = self._constraint(params, reply), [token for token in said if not is_embedding(token)]

        def attempt(constraint: Constraint | None, reply: ReplyParser | None) -> Attempt:
            sampler = self._samplers.start(params, known, constraint)
            budget = self._budget(params, prompt, said, reply)
            output = OutputProcessor(
                self.tokenizer, params, limit, constraint, continues=said != [start], reply=reply, budget=budget
            )
            return Attempt(sampler, constraint, output)

        def fresh_attempt() -> Attempt:
            return attempt(constraint.restarted() if constraint else None, reply.restarted() if reply else None)

        return Generation(
            self.context(params.adapters),
            tokens,
            params,
            borrowed,
            attempts=Attempts(attempt(constraint, reply), fresh_attempt),
            extension=extension,
            stopwatch=Stopwatch(self._load_seconds, self.engine.memory),
            is_streamed=is_streamed,
        )

    def _render(self, chat: Chat) -> str:
        """Return a chat's prompt, with the preset's messages, its control tokens sealed, and a mark for each image."""
        template, placeholder = self.template(chat), self.images.placeholder if chat.images else ""
        marked = with_image_marks(self.preset.under_chat(chat))
        return template.render(self.replies[template].for_template(marked), placeholder)

    def _shown(self, rendered: str) -> str:
        return unsealed(self.images.shown(rendered))

    def _refuse_huge(self, prompt: Prompt) -> None:
        refuse_huge(prompt, self.tokenizer, self.engine.runner.kv.context_length)

    def _begin(self, prompt: Prompt, earlier: Sequence[int], *, must_fit: bool) -> tuple[list[int], ReplyParser | None]:
        if not isinstance(tokens := self.prepared(prompt, earlier, must_fit=must_fit), ChatTokens):
            return tokens, None
        return list(tokens), self.replies[self.template(tokens.chat)].start(tokens.chat, tokens.text)

    def _constraint(self, params: SamplingParams, reply: ReplyParser | None) -> Constraint | None:
        schema, grammar, regex = sources = params.json_schema, params.grammar, params.regex
        start = partial(self._constraints.start, json_schema=schema, grammar=grammar, regex=regex)
        return reply.constraint(start, has_answer=sources != (None, None, None)) if reply else start()

    def _budget(
        self, params: SamplingParams, prompt: Prompt, history: list[int], reply: ReplyParser | None
    ) -> ReasoningBudget | None:
        """Return what counts and limits the reasoning. After a plain prompt, it is looked for only to limit it."""
        limit = None if params.reasoning_budget == -1 else params.reasoning_budget
        if limit is None and not reply:
            return None
        chat = prompt.chat if isinstance(prompt, ChatTokens) else prompt
        template = self.template(chat) if isinstance(chat, Chat) else next(iter(self.templates), None)
        if not (template and (form := self.replies[template]).has_reasoning):
            if limit is not None:
                self._warn_once(
                    "reasoning_budget has no effect: the chat template has no reasoning tags that gpullm knows"
                )
            return None
        if not reply:
            if (params.json_schema, params.grammar, params.regex) != (None, None, None):
                self._warn_once(
                    "after a plain prompt, reasoning_budget closes reasoning only where a constraint allows"
                )
            turn = itertools.takewhile(lambda token: token not in self.tokenizer.end_tokens, reversed(history))
            reply = form.follow(self.tokenizer.decode([x for x in turn if not is_embedding(x)][::-1], special=True))
        return ReasoningBudget(reply, self.tokenizer, limit)

    def _extension(self, params: SamplingParams, history: list[int], positions: list[int]) -> FixedContext:
        context = self.engine.runner.kv.context_length
        self.engine.runner.require_edit(
            moves=bool(params.context_shift) or (params.self_extend or 1) > 1, removes=False
        )
        if params.self_extend and params.self_extend > 1:
            if has_images(history):
                raise UnsupportedError("self_extend would regroup an image's positions, so it is only for text")
            rule = SelfExtend(context, params.self_extend, params.self_extend_width or DEFAULT_SELF_EXTEND_WIDTH)
            if rule.width >= context:
                raise ValueError(f"self_extend_width must be under the context of {context}, not {rule.width}")
            if not rule.could_have_left(positions):
                raise ValueError("self_extend would overwrite the positions that this sequence was edited to")
            return rule
        if not params.context_shift:
            return FixedContext(context)
        # Models lean on their first token, so a BOS always stays.
        keep = (
            len(history)
            if params.n_keep == -1
            else max(params.n_keep or 0, int(history[0] == self.tokenizer.bos_token))
        )
        if keep > context - 2:
            raise ContextOverflowError(f"keeping {keep} tokens leaves nothing to shift in the context of {context}")
        return ContextShift(context, keep)


def checked_params(params: object) -> SamplingParams:
    """Return a caller's `SamplingParams`, or the defaults for None."""
    if not isinstance(params, SamplingParams | None):
        raise TypeError(f"params must be SamplingParams, not {type(params).__name__}")
    return params or SamplingParams()


def completion(whole: Chunk) -> Completion:
    """Return the completion in the only chunk of a generation that was not streamed."""
    return Completion(**{field.name: getattr(whole, field.name) for field in fields(Completion)})


def refuse_huge(prompt: object, tokenizer: Tokenizer, context: int) -> None:
    """Refuse a text that is far beyond the context, by tokenizing only its start. What passes may be too long yet."""
    if isinstance(prompt, Infill):
        prompt = "".join([*(file[1] for file in prompt.files), prompt.prefix, prompt.suffix])
    length = max(_CHARACTERS_FOR_A_TOKEN * context, _FEWEST_CHARACTERS)
    while isinstance(prompt, str) and length < len(prompt):
        # With a wide margin, since the cut may break one token into several.
        if (count := len(tokenizer.encode(prompt[:length]))) > 2 * context:
            raise ContextOverflowError(
                f"the first {length} of {len(prompt)} characters already have {count} tokens, "
                f"and the context is {context}"
            )
        length *= 2
