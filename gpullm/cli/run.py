"""The `gpullm run` command, which continues a prompt."""

import logging
import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from typer import Option

from gpullm.chat import Chat
from gpullm.cli import options, reading
from gpullm.cli.continuation import FULL_CONTEXT_HINT, Continuation
from gpullm.cli.conversation import user_message
from gpullm.cli.progress import ProgressDisplay
from gpullm.cli.sampling import GenerationOptions, SamplerOptions
from gpullm.cli.terminal import InputReader, Multiline, Terminal
from gpullm.cli.timings import TimingTotals
from gpullm.engine import Chunk
from gpullm.engine.output import Detokenizer
from gpullm.errors import UnsupportedError
from gpullm.llm import LLM
from gpullm.sampling import SamplingParams
from gpullm.sampling.params import DEFAULT_SELF_EXTEND_WIDTH
from gpullm.storage import user_path
from gpullm.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_interactive = partial(Option, rich_help_panel="Interactive mode")
_cache = partial(Option, rich_help_panel="Prompt cache")
_context = partial(Option, rich_help_panel="Context shift and self-extend")

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}
_SILENCE_HINT = (
    "the model ended the text at once. It was trained for chats, and `run` applies no chat template; "
    "ask it with `gpullm chat MODEL -st -p PROMPT`"
)


@dataclass(frozen=True)
class InteractiveOptions:
    """The options that let the user and the model take turns."""

    interactive: Annotated[
        bool, _interactive("-i", "--interactive", help="Ask for input whenever the model stops, or at Ctrl-C.")
    ] = False
    interactive_first: Annotated[
        bool, _interactive("-if", "--interactive-first", help="Work like -i, but ask before the model starts.")
    ] = False
    reverse_prompts: Annotated[
        list[str] | None,
        _interactive("-r", "--reverse-prompt", help="Stop after this text, and show it. May be repeated."),
    ] = None
    in_prefix: Annotated[str, _interactive(help="Insert this text before each input.")] = ""
    in_suffix: Annotated[str, _interactive(help="Insert this text after each input.")] = ""
    in_prefix_bos: Annotated[bool, _interactive("--in-prefix-bos", help="Insert a BOS token before the prefix.")] = (
        False
    )
    multiline: Multiline = False

    def __post_init__(self) -> None:
        if not self.is_enabled and (self.in_prefix or self.in_suffix or self.in_prefix_bos or self.multiline):
            raise typer.BadParameter("--in-prefix, --in-suffix, --in-prefix-bos and -mli need -i or -if")

    @property
    def is_enabled(self) -> bool:
        """Whether the user gets turns to type."""
        return self.interactive or self.interactive_first

    def check(self, tokenizer: Tokenizer) -> None:
        """Refuse the options that this model's vocabulary cannot honour."""
        if self.in_prefix_bos and tokenizer.bos_token is None:
            raise UnsupportedError("--in-prefix-bos needs a BOS token, and this model has none")
        for text in self.reverse_prompts or ():
            tokens = tokenizer.encode(text, add_special=False)
            is_plain = tokens == tokenizer.encode(text, add_special=False, parse_special=False)
            if not is_plain and tokenizer.end_tokens.isdisjoint(tokens):
                raise UnsupportedError(f"the reverse prompt {text!r} has a control token, which is never in the text")


@dataclass(frozen=True)
class PromptCacheOptions:
    """The options that keep a prompt's state in a file between runs."""

    prompt_cache: Annotated[
        Path | None,
        _cache(help="Save the prompt's KV cache in this file, and reuse the prefix that the next prompt shares."),
    ] = None
    prompt_cache_all: Annotated[
        bool, _cache("--prompt-cache-all", help="Also save the input and the generated text in the prompt cache.")
    ] = False
    prompt_cache_ro: Annotated[bool, _cache("--prompt-cache-ro", help="Read the prompt cache, but never write it.")] = (
        False
    )

    def __post_init__(self) -> None:
        if self.prompt_cache_all + self.prompt_cache_ro > (self.prompt_cache is not None):
            raise typer.BadParameter("give --prompt-cache FILE with one of --prompt-cache-all and --prompt-cache-ro")
        if self.path and self.path.exists() and not self.path.is_file():
            raise ValueError(f"the prompt cache {self.path} is not a regular file")
        if self.prompt_cache_ro and not self.has_content:
            raise ValueError(f"the prompt cache {self.prompt_cache} is missing or empty, and may not be written")

    @property
    def path(self) -> Path | None:
        """The prompt cache's file, if there is one."""
        return self.prompt_cache and user_path(self.prompt_cache)

    @property
    def has_content(self) -> bool:
        """Whether the file exists and is not empty. `mktemp` leaves an empty one."""
        return self.path is not None and self.path.exists() and self.path.stat().st_size > 0


@dataclass(frozen=True)
class ContextOptions:
    """The options for generating beyond the context length."""

    context_shift: Annotated[
        bool | None,
        _context("--context-shift/--no-context-shift", help="When the context is full, drop its older half and go on."),
    ] = None
    keep: Annotated[
        int | None, _context(min=-1, help="Shift the context, but keep its first N tokens. -1 keeps the prompt.")
    ] = None
    self_extend: Annotated[
        int,
        _context("-gan", "--grp-attn-n", min=1, help="Extend the context N times with self-extend. Raise -c to match."),
    ] = 1
    self_extend_width: Annotated[
        int | None,
        _context(
            "-gaw",
            "--grp-attn-w",
            min=1,
            help="Apply self-extend to runs of N tokens.",
            show_default=str(DEFAULT_SELF_EXTEND_WIDTH),
        ),
    ] = None

    def keywords(self) -> dict[str, Any]:
        """Return keyword arguments for `SamplingParams`."""
        return {
            "context_shift": self.keep is not None if self.context_shift is None else self.context_shift,
            "n_keep": self.keep,
            "self_extend": self.self_extend,
            "self_extend_width": self.self_extend_width,
        }


@options.with_option_groups
def run(
    model: options.RunOptions,
    generation: GenerationOptions,
    samplers: SamplerOptions,
    interactive: InteractiveOptions,
    cache: PromptCacheOptions,
    context: ContextOptions,
    adapter_options: options.AdapterOptions,
    speculation: options.DraftOptions,
    vision: options.VisionOptions,
    prompt: Annotated[str | None, Option("-p", "--prompt", help="Continue this text.")] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="Read the prompt from a file.")] = None,
    image: Annotated[
        options.Files,
        options.image_option(
            metavar="FILE", help="Answer the prompt as a chat message with this image. May be repeated."
        ),
    ] = None,
    escape: Annotated[
        bool,
        Option(
            "-e",
            "--escape/--no-escape",
            help=r"Interpret escapes such as \n and \t in -p, -r, --stop, --in-prefix and --in-suffix.",
        ),
    ] = False,
    special: Annotated[
        bool, Option("-sp", "--special", help="Also print control tokens, such as the one that ends the text.")
    ] = False,
    perf: Annotated[bool, Option(help="Report the timings at the end.")] = True,
) -> None:
    """Continue a prompt.

    The prompt comes from -p, -f or standard input. No chat template is applied unless there is an --image; see also
    `gpullm chat`. Only the generated text goes to standard output.
    """
    name = model.name()
    if escape:
        prompt = prompt and _unescaped(prompt)
        generation = replace(generation, stop=list(map(_unescaped, generation.stop or ())))
        interactive = replace(
            interactive,
            reverse_prompts=list(map(_unescaped, interactive.reverse_prompts or ())),
            in_prefix=_unescaped(interactive.in_prefix),
            in_suffix=_unescaped(interactive.in_suffix),
        )
    params = SamplingParams(
        **replace(generation, stop=(generation.stop or []) + (interactive.reverse_prompts or [])).keywords(),
        **samplers.keywords(),
        **context.keywords(),
        draft_tokens=speculation.draft_tokens,
    )
    if cache.path and context.self_extend > 1:
        raise typer.BadParameter("--prompt-cache cannot be used with self-extend, which moves what is cached")
    if image and (interactive.is_enabled or interactive.reverse_prompts or cache.path):
        raise typer.BadParameter("--image takes no -i, -r or --prompt-cache; use `gpullm chat`")
    if image and special:
        raise typer.BadParameter("--image takes no --special, since a chat's reply is shown without its markup")
    images = [reading.read_image(Path(name)) for name in options.split_lists(image)]
    may_lack_prompt = interactive.is_enabled or (cache.has_content and not reading.is_piped())
    text = reading.text_or_file(prompt, file, "-p or -f") if may_lack_prompt else reading.required_text(prompt, file)

    terminal = Terminal()
    with (
        ProgressDisplay(after_bar=terminal.redraw) as progress,
        model.load(progress, name, **speculation.keywords(), **vision.keywords(is_needed=bool(images))) as llm,
    ):
        if llm.is_encoder_decoder and (interactive.is_enabled or cache.path):
            raise UnsupportedError("an encoder-decoder reads its input once, so it takes neither -i nor --prompt-cache")
        params = replace(params, adapters=adapter_options.load(llm))
        if images:
            _answer(llm, Chat([user_message(text or "", images)]), params, terminal, perf)
            return
        interactive.check(llm.tokenizer)
        tokens = llm.tokenizer.encode(text or "") if text or not cache.has_content else None
        continuation = Continuation(llm, tokens, params, cache.path if cache.has_content else None, progress)
        if cache.path and not cache.prompt_cache_ro and not continuation.is_prefilled:
            continuation.prefill()
            continuation.save(cache.path)
        verbatim = partial(Detokenizer, generation.stop or (), {}) if special else None
        loop, is_interrupted = _RunLoop(continuation, llm.tokenizer, interactive, terminal, verbatim), False
        try:
            loop.run(text or "")
        except KeyboardInterrupt:
            is_interrupted = True
        if loop.has_said_nothing and text and llm.chat_template and not _has_control_tokens(llm.tokenizer, text):
            logger.warning(_SILENCE_HINT)
        if continuation.is_full:
            logger.warning("the context of %d tokens is full; %s", llm.context_length, FULL_CONTEXT_HINT)
        if cache.path and cache.prompt_cache_all:
            continuation.save(cache.path)
        if perf and not is_interrupted:
            continuation.totals.report()
    if is_interrupted:
        raise KeyboardInterrupt


def _answer(llm: LLM, chat: Chat, params: SamplingParams, terminal: Terminal, reports_timings: bool) -> None:
    last = terminal.write_reply(llm.stream(chat, params))
    assert last.usage
    if last.usage.prompt_tokens + last.usage.completion_tokens >= llm.context_length and not params.context_shift:
        logger.warning("the context of %d tokens is full; use a larger -c", llm.context_length)
    if reports_timings:
        (totals := TimingTotals(llm)).add(last)
        totals.report()


class _Turn(NamedTuple):
    text: str  # without control tokens
    has_ended: bool  # with an end-of-sequence token


class _RunLoop:
    """Shows the text as it grows, and decides whose turn it is.

    Attributes:
        has_said_nothing: The model had the only turn, and ended it with nothing but whitespace.
    """

    def __init__(
        self,
        continuation: Continuation,
        tokenizer: Tokenizer,
        interactive: InteractiveOptions,
        terminal: Terminal,
        verbatim: Callable[[], Detokenizer] | None,
    ) -> None:
        """Set up the loop. `verbatim` makes each turn's detokenizer, if control tokens are to be shown."""
        self._continuation, self._tokenizer = continuation, tokenizer
        self._interactive, self._terminal, self._verbatim = interactive, terminal, verbatim
        self.has_said_nothing = False

    def run(self, prompt: str) -> None:
        """Generate once, or in interactive mode take turns until the input or the context ends."""
        if self._interactive.is_enabled:
            self._alternate(prompt, InputReader(self._terminal, is_multiline=self._interactive.multiline))
            return
        try:
            text, has_ended = self._model_turn()
        except BaseException:
            self._terminal.end_line()
            raise
        self.has_said_nothing = has_ended and not text.strip()
        self._terminal.write_output("\n")

    def _alternate(self, prompt: str, reader: InputReader) -> None:
        if reader.is_interactive:
            logger.info("Enter sends your text, and an empty line lets the model go on. Ctrl-C breaks in; Ctrl-D ends.")
            self._terminal.write_stderr(prompt, is_dim=True)
        is_users_turn = self._interactive.interactive_first or not prompt
        while not is_users_turn or self._user_turn(reader):
            is_users_turn = True
            try:
                if self._continuation and self._model_turn().has_ended and self._interactive.reverse_prompts:
                    self._continuation.add("", before=self._interactive.reverse_prompts[0])
                    self._terminal.end_line()
                    self._terminal.write_output(self._interactive.reverse_prompts[0])
            except KeyboardInterrupt:
                if not reader.is_interactive:
                    raise
                self._terminal.write_stderr("\n")
            if self._continuation.is_full:
                break
        self._terminal.end_line()

    def _model_turn(self) -> _Turn:
        """Generate and show one turn."""
        shown, tokens, detokenizer = "", [], self._verbatim() if self._verbatim else None
        with closing(self._continuation.generate()) as chunks:
            for chunk in chunks:
                self._terminal.write_output(self._spelled(chunk, detokenizer) if detokenizer else chunk.text)
                shown += chunk.text
                tokens += chunk.tokens
        if self._interactive.reverse_prompts and not detokenizer:
            # To the engine a reverse prompt is a stop string, which it leaves out of the text.
            generated = b"".join(map(self._tokenizer.token_bytes, tokens)).decode(errors="replace")
            if (rest := generated[generated.find(shown) + len(shown) :]).startswith(
                tuple(self._interactive.reverse_prompts)
            ):
                self._terminal.write_output(rest)
        return _Turn(shown, has_ended=not self._tokenizer.end_tokens.isdisjoint(tokens[-1:]))

    def _spelled(self, chunk: Chunk, detokenizer: Detokenizer) -> str:
        if detokenizer.has_stopped:
            return ""
        data = b"".join(self._tokenizer.token_bytes(token, special=True) for token in chunk.tokens)
        return detokenizer.add(data, is_last=chunk.finish_reason is not None)

    def _user_turn(self, reader: InputReader) -> bool:
        """Read and append one input. Return False at the end of the input."""
        interactive = self._interactive
        if reader.is_interactive:
            self._terminal.write_stderr(interactive.in_prefix)
        if not (typed := reader.read()):
            return typed is not None
        if interactive.in_prefix_bos and self._tokenizer.bos_token is not None:
            self._continuation.add_tokens([self._tokenizer.bos_token])
        typed = typed[:-1] if typed.endswith("/") else typed + "\n"
        self._continuation.add(typed, before=interactive.in_prefix, after=interactive.in_suffix)
        if reader.is_interactive:
            self._terminal.write_stderr(interactive.in_suffix)
        return True


def _has_control_tokens(tokenizer: Tokenizer, text: str) -> bool:
    return any(token in text for token in tokenizer.control_tokens)


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), text)
