"""The flags that `gpullm serve` shares with llama-server, so that the commands which people have for that one run.

Each takes effect, asks for what holds anyway, or is refused with the reason.
"""

import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from typer import BadParameter, Option

from gpullm.chat import Chat
from gpullm.cli.command import Command
from gpullm.cli.options import PANEL, RunOptions, chat_option
from gpullm.cli.reading import json_object
from gpullm.config import MAX_BATCH_TOKENS
from gpullm.errors import UnsupportedError
from gpullm.llm import LLM

logger = logging.getLogger(__name__)

_model = partial(Option, rich_help_panel=PANEL)
_context = partial(Option, rich_help_panel="Context")
_embedding = partial(Option, rich_help_panel="Embedding and reranking")
_holds = partial(Option, rich_help_panel="For llama-server's scripts")

_ON_OR_AUTO = "on|enabled|true|1|auto|-1"
_OFF = "off|disabled|false|0"
_NICENESS = {-1: 5, 1: -5, 2: -10, 3: -20}
_REFUSALS = {
    "--no-jinja": "chats are always rendered by a Jinja template",
    "-nocb --no-cont-batching": "batching is always continuous; -np 1 runs one request at a time",
    "--ui --webui --path --ui-config --webui-config": "there is no web interface",
    "--props": "only flags set the defaults",
    "--slot-save-path": "requests share one prefix cache, which --prompt-cache FOLDER keeps on disk",
    "-sps --slot-prompt-similarity": "every request reuses the longest prefix that any other has left",
    "--swa-full -ctxcp --ctx-checkpoints --swa-checkpoints": "checkpoints for prefix reuse are placed automatically",
    "-nkvo --no-kv-offload": "a layer's KV cache is on that layer's device",
    "-fitt --fit-target -fitc --fit-ctx --models-max": "memory is bounded by --max-memory",
    "--models-dir --models-preset": "name the models, as in `gpullm serve FOLDER/*.gguf`; a Modelfile has settings",
    "--no-models-autoload": "a model is loaded when it is named, unless that request has ?autoload=false",
    "-mmu --mmproj-url": "name a file on Hugging Face, as in --mmproj owner/repo:FILE.gguf",
    "--no-mmproj-offload -mmdev --mmproj-device": "a vision projector runs on the model's first device",
    "--image-min-tokens": "an image gets the least that the model's own processor gives it",
    "--mtmd-batch-max-tokens": "images are encoded one at a time",
    "--media-path": "a request's images must be inline, since the server opens no file",
    "--video-fps": "gpullm reads no video",
    "-to --timeout": "a reply may take any time, and the other time limits are fixed",
    "--threads-http": "one event loop serves all connections",
    "--sse-ping-interval": "a silent stream gets a keep-alive every 15 s, unless its request has sse_ping_interval",
    "--ssl-key-file --ssl-cert-file --api-prefix": "put a proxy in front of the server",
    "--cors-origins": "use --allow-origin",
    "-hft --hf-token": "set HF_TOKEN",
    "--offline": "set HF_HUB_OFFLINE=1",
    "-mu --model-url -dr --docker-repo": "models are downloaded only from Hugging Face, by name",
    "-C --cpu-mask -Cr --cpu-range --cpu-strict --poll": "start the server under numactl or taskset",
    "--rpc": "use --split-mode under torchrun",
    "--spec-default": "choose the draft with -md or --spec-type",
    "--draft-min --spec-draft-n-min --draft-p-min --spec-draft-p-min": "a draft's length adapts, up to --draft-max",
    "-devd --device-draft -cd --ctx-size-draft -ctkd -ctvd": "a draft model has the main one's devices and cache",
    "-sp --special": "text never holds control tokens; ask for return_tokens",
    "--no-prefill-assistant": "a last assistant message is continued, unless the request has add_generation_prompt",
    "--reasoning-preserve --no-reasoning-preserve": "set the template's own variable with --chat-template-kwargs",
}


class ServeCommand(Command):
    """The parser of `serve`, which knows how llama-server's differs."""

    refusals: ClassVar[Mapping[str, str]] = {
        flag: reason for flags, reason in _REFUSALS.items() for flag in flags.split()
    }

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Give a bare `-fa` its value, and drop a count of threads or slots of -1, which means the default."""
        words, rest = list[str](), args[::-1]
        while rest:
            words.append(word := rest.pop())
            following = rest[-1] if rest else ""
            if word in ("-fa", "--flash-attn") and not re.fullmatch(f"{_ON_OR_AUTO}|{_OFF}", following):
                words.append("on")
            elif word in ("-t", "--threads", "-tb", "--threads-batch", "-np", "--parallel") and following == "-1":
                del words[-1], rest[-1]
            elif word in ("-sm", "--split-mode") and following == "none":
                raise BadParameter("--split-mode none is not supported: name one GPU, as in -dev cuda:0")
        return super().parse_args(ctx, words)


@dataclass(frozen=True)
class ChatOptions:
    """The defaults of chats."""

    reasoning: Annotated[
        Literal["auto", "on", "off"],
        chat_option("-rea", "--reasoning", help="Switch reasoning on or off. auto leaves it to the template."),
    ] = "auto"
    reasoning_effort: Annotated[
        str, chat_option(metavar="LEVEL", help="Reason this hard, such as low or high. default is the template's.")
    ] = "default"
    reasoning_format: Annotated[
        Literal["auto", "deepseek", "deepseek-legacy", "none"],
        chat_option(
            help="Put the reasoning of OpenAI's chats in reasoning_content (deepseek and auto), between <think> tags "
            "in the content (none), or in both (deepseek-legacy)."
        ),
    ] = "auto"
    chat_template_kwargs: Annotated[
        str, chat_option(metavar="JSON", help="Pass the variables in this JSON object to the template.")
    ] = ""

    def defaults(self) -> dict[str, Any]:
        """Return fields of the server's `Defaults`. The flags mean what a request's fields of those names do."""
        from gpullm.server.bodies import template_options
        from gpullm.server.errors import ApiError

        variables = json_object(self.chat_template_kwargs or "{}", "--chat-template-kwargs")
        if self.reasoning != "auto":
            variables["enable_thinking"] = self.reasoning == "on"
        effort = None if self.reasoning_effort == "default" else self.reasoning_effort
        try:
            given = template_options(variables, None, effort)
        except ApiError as error:
            raise BadParameter(f"in --chat-template-kwargs, {error.message}") from None
        chat = Chat([{"role": "user"}], **given)  # which checks them
        return {
            "reasoning": chat.reasoning,
            "template_variables": chat.template_variables or {},
            "reasoning_format": self.reasoning_format,
        }


@dataclass(frozen=True)
class EmbeddingOptions:
    """The defaults of embedding and reranking."""

    truncate: Annotated[
        bool, _embedding("--truncate", help="Cut a text to embed or rerank to the context, instead of refusing it.")
    ] = False
    pooling: Annotated[
        Literal["none", "mean", "cls", "last", "rank"] | None,
        _embedding(help="Pool embeddings in this way, instead of the model's own. rank is --reranking."),
    ] = None
    embd_normalize: Annotated[
        int, _embedding(min=-1, help="Scale embeddings to a p-norm of 1. -1 does not, and 0 scales to int16's range.")
    ] = 2
    embedding: Annotated[
        bool, _embedding("--embedding", "--embeddings", help="Bound -c by the trained length. Embedding is always on.")
    ] = False
    reranking: Annotated[
        bool,
        _embedding("--rerank", "--reranking", help="Do the same, and check for a reranker. Reranking is always on."),
    ] = False

    @property
    def wants_reranker(self) -> bool:
        """Whether the flags say that the model is a reranker."""
        return self.reranking or self.pooling == "rank"

    def defaults(self) -> dict[str, Any]:
        """Return fields of the server's `Defaults`."""
        pooling = None if self.pooling == "rank" else self.pooling
        return {"truncate": self.truncate, "pooling": pooling, "norm": self.embd_normalize}

    def check(self, llm: LLM) -> None:
        """Raise unless a server's only model is of the kind that the flags say."""
        if self.wants_reranker and "rerank" not in llm.abilities:
            raise UnsupportedError("--reranking needs a reranker, and this model has no classifier")


@dataclass(frozen=True)
class ContextOptions:
    """The options for how contexts share the KV cache, and for what becomes of one that is full."""

    kv_unified: Annotated[
        bool | None,
        _context(
            "-kvu/-no-kvu",
            "--kv-unified/--no-kv-unified",
            help="Make -c the size of the KV cache, of which a request may use all, or else its share of -np. "
            "With neither flag, -c is the context of each request.",
        ),
    ] = None
    context_shift: Annotated[
        bool, _context(help="Let a reply go on past a full context, by dropping the older half of it.")
    ] = False
    keep: Annotated[int, _context(min=-1, help="Keep the first N tokens in a context shift. -1 keeps the prompt.")] = 0
    cache_prompt: Annotated[bool, _context(help="Reuse prefixes from earlier requests.")] = True

    def sampling(self) -> dict[str, Any]:
        """Return keyword arguments for `SamplingParams`. As in `gpullm run`, `--keep` implies a context shift."""
        shifts = self.context_shift or bool(self.keep)
        return {"context_shift": shifts, "n_keep": self.keep or None, "cache_prompt": self.cache_prompt}

    def sizes(self, context: int, parallel: int | None, cache_tokens: int | None) -> tuple[int, int | None]:
        """Return the context of one request and the size of the KV cache, from `-c`, `-np` and `--cache-tokens`."""
        if self.kv_unified is None or not context:
            return context, cache_tokens
        if cache_tokens:
            raise BadParameter("with --kv-unified or --no-kv-unified, -c is the cache's size; leave out --cache-tokens")
        return context if self.kv_unified else max(1, context // (parallel or 1)), context


def _only(allowed: str, *, reason: str) -> Callable[[str | None], str | None]:
    """Return the callback of an option that accepts only the values of a pattern, which ask for what holds."""

    def check(value: str | None) -> str | None:
        if value is not None and not re.fullmatch(allowed, value):
            raise BadParameter(f"{value!r} is not supported: {reason}")
        return value

    return check


@dataclass(frozen=True)
class ScriptOptions:
    """llama-server's other common options. Most ask for what always holds."""

    hf_file: Annotated[
        str | None, _model("-hff", "--hf-file", metavar="FILE", help="Use this file of the first model's repository.")
    ] = None
    ubatch_size: Annotated[
        int | None, _model("-ub", "--ubatch-size", min=1, help="Do as -b does. Of the two, the smaller counts.")
    ] = None
    prio: Annotated[int, _holds(min=-1, max=3, help="Set the process's priority, from -1 (low) to 3 (highest).")] = 0
    slots: Annotated[bool, _holds(help="Answer GET /slots, which has only counts.")] = True
    cache_reuse: Annotated[
        int,
        _holds(
            min=0,
            help="Reuse cached tokens, which always holds for a prefix of any length. Unlike llama-server, gpullm "
            "shifts no later chunk into place, and warns of that.",
        ),
    ] = 0
    flash_attn: Annotated[
        str | None,
        _holds(
            "-fa",
            "--flash-attn",
            metavar="[on|auto]",
            callback=_only(_ON_OR_AUTO, reason="gpullm has no other attention"),
            help="Use fused attention, which always holds.",
        ),
    ] = None
    fit: Annotated[
        str | None,
        _holds(
            "-fit",
            "--fit",
            metavar="on",
            callback=_only(_ON_OR_AUTO, reason="set -ngl, -c and --cache-tokens to leave nothing to fit"),
            help="Fit what no flag sets to the free memory, which always holds.",
        ),
    ] = None
    main_gpu: Annotated[
        str | None,
        _holds(
            "-mg",
            "--main-gpu",
            metavar="0",
            callback=_only("0", reason="name the main GPU first, as in -dev cuda:1,cuda:0"),
            help="Make the first device the main one, which always holds.",
        ),
    ] = None
    draft_layers: Annotated[
        str | None,
        _holds(
            *("-ngld", "--gpu-layers-draft", "--spec-draft-ngl"),
            metavar="all",
            callback=_only("all|auto|-1|[0-9]{3,}|99", reason="a draft model is on the GPU as far as it fits"),
            help="Offload as much of a draft model as fits, which holds unless -ngl is 0.",
        ),
    ] = None
    jinja: Annotated[bool, _holds("--jinja", help="Render chats with Jinja, which always holds.")] = False
    cont_batching: Annotated[bool, _holds("-cb", "--cont-batching", help="Batch continuously, which always holds.")] = (
        False
    )
    metrics: Annotated[bool, _holds("--metrics", help="Answer GET /metrics, which always holds.")] = False
    no_webui: Annotated[bool, _holds("--no-webui", "--no-ui", help="Serve no web pages, which always holds.")] = False
    mmproj_auto: Annotated[
        bool, _holds("--mmproj-auto", help="Use a model's own vision projector, which holds without --no-mmproj.")
    ] = False
    mmproj_offload: Annotated[
        bool, _holds("--mmproj-offload", help="Run a vision projector on the first device, which always holds.")
    ] = False
    no_warmup: Annotated[
        bool, _holds("--no-warmup", help="Run no empty prompt at the start, which always holds. Kernels still compile.")
    ] = False

    def apply(self) -> None:
        """Set the priority, which threads that start later inherit, and warn of what is not done."""
        if self.cache_reuse:
            logger.warning("--cache-reuse: prefixes are reused, but what follows a prompt's first change is recomputed")
        if self.prio:
            try:
                os.setpriority(os.PRIO_PROCESS, 0, _NICENESS[self.prio])
            except PermissionError:
                logger.warning("--prio %d needs privileges that this process lacks, so it has no effect", self.prio)

    def keywords(self, model: RunOptions) -> dict[str, Any]:
        """Return the keyword arguments of `LLM` that replace those of the model's options."""
        if not self.ubatch_size:
            return {}
        return {"batch_tokens": min(self.ubatch_size, model.batch_tokens or MAX_BATCH_TOKENS)}
