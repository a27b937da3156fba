"""`gpullm run`: continue a prompt."""

import logging
import re
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from gpullm.cli import options, reading
from gpullm.cli.additions import Adapting, Drafting
from gpullm.cli.continuation import WAYS_ON, Continuation, has_encoder
from gpullm.cli.progress import ProgressDisplay
from gpullm.cli.sampling import GenerationOptions, SamplerOptions
from gpullm.cli.terminal import Keyboard, Multiline, Screen
from gpullm.errors import UnsupportedError
from gpullm.sampling import SamplingParams
from gpullm.sampling.params import USUAL_SELF_EXTEND_WIDTH
from gpullm.storage import user_path
from gpullm.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_turns = partial(Option, rich_help_panel="Taking turns")
_cache = partial(Option, rich_help_panel="Prompt cache")
_beyond = partial(Option, rich_help_panel="Beyond the context")

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}


@dataclass(frozen=True)
class Turns:
    interactive: Annotated[
        bool, _turns("-i", "--interactive", help="Ask for input whenever the model stops, or at Ctrl-C.")
    ] = False
    interactive_first: Annotated[bool, _turns("-if", "--interactive-first", help="The same, and ask first.")] = False
    reverse_prompts: Annotated[
        list[str] | None, _turns("-r", "--reverse-prompt", help="Stop after this text. Repeatable.")
    ] = None
    in_prefix: Annotated[str, _turns(help="Put this before each input.")] = ""
    in_suffix: Annotated[str, _turns(help="Put this after each input.")] = ""
    in_prefix_bos: Annotated[bool, _turns("--in-prefix-bos", help="Put a BOS before the prefix.")] = False
    multiline: Multiline = False

    def __post_init__(self) -> None:
        if not self.is_on and (self.in_prefix or self.in_suffix or self.in_prefix_bos or self.multiline):
            raise typer.BadParameter("--in-prefix, --in-suffix, --in-prefix-bos and -mli need -i or -if")

    @property
    def is_on(self) -> bool:
        return self.interactive or self.interactive_first

    def check(self, tokenizer: Tokenizer) -> None:
        if self.in_prefix_bos and tokenizer.bos_token is None:
            raise UnsupportedError("--in-prefix-bos needs a BOS token, and this model has none")
        for text in self.reverse_prompts or ():
            tokens = tokenizer.encode(text, add_special=False)
            is_plain = tokens == tokenizer.encode(text, add_special=False, parse_special=False)
            if not is_plain and tokenizer.end_tokens.isdisjoint(tokens):
                raise UnsupportedError(f"the reverse prompt {text!r} has a control token, which is never in the text")


@dataclass(frozen=True)
class Caching:
    prompt_cache: Annotated[
        Path | None, _cache(help="Keep the prompt's state in this file, and skip what the next prompt shares with it.")
    ] = None
    prompt_cache_all: Annotated[
        bool, _cache("--prompt-cache-all", help="Keep the input and the generated text in it too.")
    ] = False
    prompt_cache_ro: Annotated[bool, _cache("--prompt-cache-ro", help="Read it, and never write it.")] = False

    def __post_init__(self) -> None:
        if self.prompt_cache_all + self.prompt_cache_ro > (self.prompt_cache is not None):
            raise typer.BadParameter("give --prompt-cache FILE with one of --prompt-cache-all and --prompt-cache-ro")
        if self.path and self.path.exists() and not self.path.is_file():
            raise ValueError(f"the prompt cache {self.path} is not a regular file")
        if self.prompt_cache_ro and not self.is_filled:
            raise ValueError(f"the prompt cache {self.prompt_cache} is missing or empty, and may not be written")

    @property
    def path(self) -> Path | None:
        return self.prompt_cache and user_path(self.prompt_cache)

    @property
    def is_filled(self) -> bool:
        """`mktemp` leaves an empty file."""
        return self.path is not None and self.path.exists() and self.path.stat().st_size > 0


@dataclass(frozen=True)
class Extending:
    context_shift: Annotated[
        bool | None,
        _beyond("--context-shift/--no-context-shift", help="When the context is full, drop its older half and go on."),
    ] = None
    keep: Annotated[
        int | None, _beyond(min=-1, help="Shift, but keep so many tokens at the start; -1 keeps the prompt.")
    ] = None
    self_extend: Annotated[
        int, _beyond("-gan", "--grp-attn-n", min=1, help="Self-extend: reach so many times as far. Raise -c to match.")
    ] = 1
    self_extend_width: Annotated[
        int | None,
        _beyond("-gaw", "--grp-attn-w", min=1, help="In runs of so many.", show_default=str(USUAL_SELF_EXTEND_WIDTH)),
    ] = None

    def keywords(self) -> dict[str, Any]:
        """Of `SamplingParams`."""
        return {
            "context_shift": self.keep is not None if self.context_shift is None else self.context_shift,
            "n_keep": self.keep,
            "self_extend": self.self_extend,
            "self_extend_width": self.self_extend_width,
        }


@options.with_shared
def run(
    running: options.Running,
    generation: GenerationOptions,
    samplers: SamplerOptions,
    turns: Turns,
    caching: Caching,
    extending: Extending,
    adapting: Adapting,
    drafting: Drafting,
    prompt: Annotated[str | None, Option("-p", "--prompt", help="The text to continue, as it is.")] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="Read the prompt from a file.")] = None,
    escape: Annotated[
        bool,
        Option(
            "-e", "--escape/--no-escape", help=r"Read \n, \t and the like in -p, -r, --stop and --in-prefix/suffix."
        ),
    ] = False,
    perf: Annotated[bool, Option(help="Report the timings at the end.")] = True,
) -> None:
    """Continue a prompt.

    It comes from -p, from -f or on standard input. No chat template is applied; for that, see `gpullm chat`. Only the
    generated text goes to standard output.
    """
    name = running.name()
    if escape:
        prompt = prompt and _unescaped(prompt)
        generation = replace(generation, stop=list(map(_unescaped, generation.stop or ())))
        turns = replace(
            turns,
            reverse_prompts=list(map(_unescaped, turns.reverse_prompts or ())),
            in_prefix=_unescaped(turns.in_prefix),
            in_suffix=_unescaped(turns.in_suffix),
        )
    params = SamplingParams(
        **replace(generation, stop=(generation.stop or []) + (turns.reverse_prompts or [])).keywords(),
        **samplers.keywords(),
        **extending.keywords(),
        draft_tokens=drafting.draft_tokens,
    )
    if caching.path and extending.self_extend > 1:
        raise typer.BadParameter("--prompt-cache cannot be used with self-extend, which moves what is cached")
    may_lack_prompt = turns.is_on or (caching.is_filled and not reading.is_piped())
    text = reading.either(prompt, file, "-p or -f") if may_lack_prompt else reading.required_text(prompt, file)

    screen = Screen()
    with (
        ProgressDisplay(after_bar=screen.redraw) as progress,
        running.load(progress, name, draft=drafting.draft) as llm,
    ):
        if has_encoder(llm) and (turns.is_on or caching.path):
            raise UnsupportedError("an encoder-decoder reads its input once, so it takes neither -i nor --prompt-cache")
        turns.check(llm.tokenizer)
        tokens = llm.tokenizer.encode(text or "") if text or not caching.is_filled else None
        params = replace(params, adapters=adapting.load(llm))
        story = Continuation(llm, tokens, params, caching.path if caching.is_filled else None, progress)
        if caching.path and not caching.prompt_cache_ro and not story.is_computed:
            story.compute()
            story.save(caching.path)
        teller, is_interrupted = _Teller(story, llm.tokenizer, turns, screen), False
        try:
            teller.tell(text or "")
        except KeyboardInterrupt:
            is_interrupted = True
        if story.is_full:
            logger.warning("the context of %d tokens is full; %s", llm.context_length, WAYS_ON)
        if caching.path and caching.prompt_cache_all:
            story.save(caching.path)
        if perf and not is_interrupted:
            story.tally.report()
    if is_interrupted:
        raise KeyboardInterrupt


class _Teller:
    """Shows the text as it grows, and decides whose turn it is."""

    def __init__(self, story: Continuation, tokenizer: Tokenizer, turns: Turns, screen: Screen) -> None:
        self._story, self._tokenizer, self._turns, self._screen = story, tokenizer, turns, screen

    def tell(self, prompt: str) -> None:
        if self._turns.is_on:
            self._alternate(prompt, Keyboard(self._screen, is_multiline=self._turns.multiline))
            return
        try:
            self._model_turn()
        except BaseException:
            self._screen.end_line()
            raise
        self._screen.say("\n")

    def _alternate(self, prompt: str, keyboard: Keyboard) -> None:
        if keyboard.is_person:
            logger.info("Enter sends your text, and an empty line lets the model go on. Ctrl-C breaks in; Ctrl-D ends.")
            self._screen.aside(prompt, is_dim=True)
        is_users_turn = self._turns.interactive_first or not prompt
        while not is_users_turn or self._user_turn(keyboard):
            is_users_turn = True
            try:
                if self._story and self._model_turn() and self._turns.reverse_prompts:
                    self._story.add("", before=self._turns.reverse_prompts[0])
                    self._screen.end_line()
                    self._screen.say(self._turns.reverse_prompts[0])
            except KeyboardInterrupt:
                if not keyboard.is_person:
                    raise
                self._screen.aside("\n")
            if self._story.is_full:
                break
        self._screen.end_line()

    def _model_turn(self) -> bool:
        """Gives whether the model ended it with a token of its own."""
        shown, tokens = "", []
        with closing(self._story.speak()) as chunks:
            for chunk in chunks:
                self._screen.say(chunk.text)
                shown += chunk.text
                tokens += chunk.tokens
        if self._turns.reverse_prompts:
            # To the engine a reverse prompt is a stop string, which it leaves out of the text.
            said = b"".join(map(self._tokenizer.token_bytes, tokens)).decode(errors="replace")
            if (rest := said[said.find(shown) + len(shown) :]).startswith(tuple(self._turns.reverse_prompts)):
                self._screen.say(rest)
        return not self._tokenizer.end_tokens.isdisjoint(tokens[-1:])

    def _user_turn(self, keyboard: Keyboard) -> bool:
        """Gives whether there was any more input."""
        turns = self._turns
        if keyboard.is_person:
            self._screen.aside(turns.in_prefix)
        if not (typed := keyboard.read()):
            return typed is not None
        if turns.in_prefix_bos and self._tokenizer.bos_token is not None:
            self._story.add_tokens([self._tokenizer.bos_token])
        typed = typed[:-1] if typed.endswith("/") else typed + "\n"
        self._story.add(typed, before=turns.in_prefix, after=turns.in_suffix)
        if keyboard.is_person:
            self._screen.aside(turns.in_suffix)
        return True


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), text)
