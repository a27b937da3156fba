"""What becomes of a request that outgrows its context: forgotten messages, a cut prompt, and context shift.

An image is forgotten only with its message. A prompt that has one is neither cut nor shifted.
"""

import logging
from bisect import bisect_left
from dataclasses import replace

from gpullm.chat import Chat
from gpullm.engine.processor import Prompt
from gpullm.errors import ContextOverflowError
from gpullm.kv_cache.images import has_images
from gpullm.llm import LLM
from gpullm.sampling import SamplingParams
from gpullm.server.request import Overflow

logger = logging.getLogger(__name__)

_MAX_CONTEXTS = 10  # that one reply may fill by shifting, so that a model that loops comes to an end


def fitted(llm: LLM, prompt: Prompt, params: SamplingParams, rule: Overflow) -> tuple[list[int], SamplingParams]:
    """Return a prompt's tokens, shortened as far as `rule` allows, and the parameters for the room that is left."""
    context = min(rule.context_length or llm.context_length, llm.context_length)
    shifts = rule.shift and llm.can_shift
    if (tokens := _tokens_within(llm, prompt, context - 1)) is None:
        _require_requested_context(llm, rule)
        if rule.truncate and isinstance(prompt, Chat):
            reply_room = 1 if shifts and not prompt.images else max(1, min(context // 4, params.max_tokens or context))
            prompt = _latest_messages(llm, prompt, context - reply_room)
        tokens = llm.prepare(prompt, bounded=not (rule.truncate and rule.shift))
    keep = min(len(tokens) if rule.keep < 0 else rule.keep, context * 3 // 4)
    if len(tokens) >= context:
        if not (rule.truncate and rule.shift and context > 1) or has_images(tokens):
            raise ContextOverflowError(f"the prompt has {len(tokens)} tokens, and the context is {context}")
        head = max(keep, tokens[0] == llm.tokenizer.bos_token)
        cut = slice(head, len(tokens) - (context - head) // 2)
        logger.warning("a prompt of %d tokens loses %d, to fit a context of %d", len(tokens), cut.stop - head, context)
        del tokens[cut]
    room = _MAX_CONTEXTS * context if shifts and not has_images(tokens) else context - len(tokens)
    limit = room if params.max_tokens is None else min(room, params.max_tokens)
    if len(tokens) + limit > llm.context_length:
        return tokens, replace(params, max_tokens=limit, context_shift=True, n_keep=keep)
    return tokens, replace(params, max_tokens=limit)


def _require_requested_context(llm: LLM, rule: Overflow) -> None:
    """Refuse to shorten a prompt for a client that asked for a longer context than the server gave the model."""
    trained = llm.metadata.get(f"{llm.metadata['general.architecture']}.context_length", 0)
    if min(rule.context_length or 0, trained) > llm.context_length:
        raise ContextOverflowError(
            f"the prompt needs num_ctx of {rule.context_length}, and the model is loaded with a context of "
            f"{llm.context_length}; lower num_ctx, or start the server with a larger -c"
        )


def _latest_messages(llm: LLM, chat: Chat, maximum: int) -> Chat:
    """Return as much of a chat's end as has at most `maximum` tokens, or else the least that can be answered.

    System messages and the user's last message stay. No answer is left without its question, nor a tool's result
    without its call, since templates refuse both.
    """
    roles = [message["role"] for message in chat.messages]
    question = max((at for at, role in enumerate(roles) if role == "user"), default=-1)
    starts = [at for at, role in enumerate(roles) if role == "user" or (role == "assistant" and at > question)] or [0]

    def since(start: int) -> Chat:
        kept = (at for at, role in enumerate(roles) if at >= start or at == question or role == "system")
        return replace(chat, messages=[chat.messages[at] for at in kept])

    def fits(start: int) -> bool:
        return _tokens_within(llm, since(start), maximum) is not None

    shorter = since(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])
    if dropped := len(roles) - len(shorter.messages):
        logger.warning("a chat loses %d of its %d messages, to fit the context", dropped, len(roles))
    return shorter


def _tokens_within(llm: LLM, prompt: Prompt, maximum: int) -> list[int] | None:
    """Return a prompt's tokens, or None if there are too many. Of a huge prompt only the start is tokenized."""
    try:
        tokens = llm.prepare(prompt, bounded=True)
    except ContextOverflowError:
        return None
    return tokens if len(tokens) <= maximum else None
