"""The `gpullm chat` command, which holds a conversation through the model's chat template."""

import errno
import logging
import os
import re
from collections.abc import Callable, Generator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import typer
from typer import Option

from gpullm.cli import options, reading
from gpullm.cli.conversation import Conversation
from gpullm.cli.progress import ProgressDisplay
from gpullm.cli.sampling import GenerationOptions, SamplerOptions
from gpullm.cli.terminal import InputReader, Multiline, Terminal
from gpullm.cli.timings import TimingTotals
from gpullm.engine import Chunk
from gpullm.errors import Error, UnsupportedError
from gpullm.files.mmproj_choice import text_only_reason
from gpullm.images import InputImage
from gpullm.llm import LLM
from gpullm.sampling import SamplingParams
from gpullm.storage import atomic_write, user_path

logger = logging.getLogger(__name__)

REASONING = {"auto": None, "on": True, "off": False, "low": "low", "medium": "medium", "high": "high"}
ReasoningFlag = Annotated[
    Literal["auto", "on", "off", "low", "medium", "high"],
    options.chat_option(
        "-rea",
        "--reasoning",
        "--reasoning-effort",
        help="Switch the model's reasoning on or off, or set its effort.",
    ),
]
_KEYS = """Enter sends. Alt-Enter, or a backslash and Enter, starts a new line.
Up and Ctrl-R bring back earlier input, and Tab completes a command.
Ctrl-C stops a reply. At the prompt, Ctrl-C or Ctrl-D exits."""


@options.with_option_groups
def chat(
    model: options.RunOptions,
    template: options.TemplateOptions,
    generation: GenerationOptions,
    samplers: SamplerOptions,
    adapter_options: options.AdapterOptions,
    speculation: options.DraftOptions,
    offloading: options.OffloadOptions,
    vision: options.VisionOptions,
    system: Annotated[
        str | None, Option("-sys", "--system-prompt", help="Use this system prompt instead of the template's.")
    ] = None,
    system_file: Annotated[
        Path | None, Option("-sysf", "--system-prompt-file", help="Read the system prompt from a file.")
    ] = None,
    prompt: Annotated[str | None, Option("-p", "--prompt", help="Send this as the first message.")] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="Read the first message from a file.")] = None,
    image: Annotated[
        options.Files,
        options.image_option(metavar="FILE", help="Put this image before the first message. May be repeated."),
    ] = None,
    single_turn: Annotated[
        bool, Option("-st", "--single-turn", help="Answer -p, -f or all of standard input, and exit.")
    ] = False,
    multiline: Multiline = False,
    history_file: Annotated[Path | None, Option(help="Keep what you type in this file, for later chats.")] = None,
    context_shift: Annotated[bool, Option(help="Drop the oldest messages when the context fills.")] = True,
    show_timings: Annotated[bool, Option(help="Report the speed of each reply.")] = False,
    reasoning: ReasoningFlag = "auto",
    chat_template_kwargs: Annotated[
        str | None, options.chat_option(metavar="JSON", help="Pass the variables in this JSON object to the template.")
    ] = None,
) -> None:
    """Chat with a model.

    Type /help in the chat to list its keys and commands. From a pipe, each line is a message. Answers go to standard
    output, and reasoning to standard error.
    """
    name, keywords = model.name(), template.keywords() | offloading.keywords() | speculation.keywords()
    keywords |= vision.keywords(is_needed=bool(image))
    images = [reading.read_image(Path(name)) for name in options.split_lists(image)]
    params = SamplingParams(**generation.keywords(), **samplers.keywords(), draft_tokens=speculation.draft_tokens)
    system = reading.text_or_file(system, system_file, "-sys or -sysf")
    first = reading.required_text(prompt, file) if single_turn else reading.text_or_file(prompt, file, "-p or -f")
    if single_turn and (multiline or history_file):
        raise typer.BadParameter("-mli and --history-file would have no effect with -st")
    variables = reading.json_object(chat_template_kwargs, "--chat-template-kwargs") if chat_template_kwargs else None
    if history_file:
        (history_file := user_path(history_file)).touch(0o600)  # which also fails now, and not at the first message
    terminal = Terminal()
    with ProgressDisplay(after_bar=terminal.redraw) as progress, model.load(progress, name, **keywords) as llm:
        if llm.chat_template is None:
            raise UnsupportedError("this model has no chat template; give --chat-template-file, or use `gpullm run`")
        params = replace(params, adapters=adapter_options.load(llm))
        conversation = Conversation(llm, params, context_shift=context_shift, template_variables=variables)
        loop = _ChatLoop(llm, conversation, terminal, images, shows_timings=show_timings)
        conversation.system = system
        loop.set_reasoning(reasoning)
        if single_turn:
            loop.show(conversation.ask(first or "", images))
        else:
            loop.run(first, InputReader(terminal, is_multiline=multiline, history=history_file, commands=loop.names))


class _Command(NamedTuple):
    """A slash command of the chat."""

    argument: str
    help: str
    action: Callable[[str], object]


class _ChatLoop:
    """Reads messages and commands, and shows the replies."""

    def __init__(
        self, llm: LLM, conversation: Conversation, terminal: Terminal, images: list[InputImage], *, shows_timings: bool
    ) -> None:
        self._llm, self._conversation, self._shows_timings, self._terminal = llm, conversation, shows_timings, terminal
        self._texts, self._images = list[str](), images  # which go with the next message
        self._takes_commands = False
        self._commands = {
            "/regen": _Command("", "Answer the last message again", lambda _: self.show(conversation.regenerate())),
            "/continue": _Command(
                "", "Continue a reply that was cut short", lambda _: self.show(conversation.continue_reply())
            ),
            "/undo": _Command("", "Take back the files for the next message, or else the last exchange", self._undo),
            "/clear": _Command("", "Clear the conversation, but keep the system prompt", self._clear),
            "/system": _Command("[TEXT]", "Set the system prompt, or go back to the template's", self._set_system),
            "/reasoning": _Command("MODE", f"Set the reasoning mode: {', '.join(REASONING)}", self.set_reasoning),
            "/read": _Command("FILE", "Put a text file before the next message", self._read),
            "/image": _Command("FILE", "Put an image before the next message", self._add_image),
            "/save": _Command("FILE", "Write the messages to a new file, as JSON", self._save),
            "/help": _Command("", "Show this help", self._help),
            "/exit": _Command("", "Exit the chat", self._exit),
        }
        self.names = list(self._commands)

    def run(self, first: str | None, reader: InputReader) -> None:
        """Handle messages and commands until the input ends.

        At a terminal, a mistake is reported and the chat goes on. In a pipe, whose later lines depend on it, it is
        fatal.
        """

        def attempt(action: Callable[[str], None], text: str) -> None:
            try:
                action(text)
            except (KeyboardInterrupt, Error, ValueError) as error:
                if not reader.is_interactive:
                    raise
                if not isinstance(error, KeyboardInterrupt):
                    logger.error("%s", error)

        self._takes_commands = True
        if reader.is_interactive:
            logger.info("The context holds %d tokens. /help lists the keys and the commands.", self._llm.context_length)
        if first:
            attempt(self._ask, first)
        while True:
            if reader.is_interactive:
                self._terminal.write_stderr("\n> ")
            if (text := reader.read()) is None:
                return
            if text.strip():
                attempt(self._run_command if re.match(r"/[a-z]+(\s|$)", text) else self._ask, text)

    def show(self, reply: Generator[Chunk, None, None]) -> None:
        """Print a reply as it streams, with its reasoning on standard error."""
        chunk = self._terminal.write_reply(reply)
        if chunk.finish_reason == "length":
            self._warn_of_truncation(chunk)
        if self._shows_timings:
            (totals := TimingTotals(self._llm)).add(chunk)
            logger.info("%s", totals.summary())

    def set_reasoning(self, mode: str) -> None:
        """Set the reasoning mode, with a warning if the template ignores it."""
        if mode not in REASONING:
            raise ValueError(f"/reasoning takes one of {', '.join(REASONING)}, not {mode!r}")
        if mode != "auto" and not self._conversation.supports_reasoning_switch():
            logger.warning("this model's template has no switch for reasoning, so %s changes nothing", mode)
        self._conversation.reasoning = REASONING[mode]

    def _warn_of_truncation(self, last: Chunk) -> None:
        assert last.usage
        if last.usage.prompt_tokens + last.usage.completion_tokens < self._llm.context_length:
            cause, hint = "-n", "/continue goes on"
        elif self._conversation.can_shift:
            cause, hint = "a full context", "/continue forgets older messages and goes on"
        else:
            cause, hint = "a full context", "ask something else, /clear, or start again with a larger -c"
        is_hinted = self._takes_commands and (self._conversation.can_continue or "/continue" not in hint)
        logger.warning("the reply was cut short by %s%s", cause, f"; {hint}" * is_hinted)

    def _ask(self, text: str) -> None:
        count = len(self._conversation.exchanges)
        try:
            self.show(self._conversation.ask("\n\n".join([*self._texts, text]), self._images))
        finally:
            if len(self._conversation.exchanges) > count:  # otherwise they wait for the next try, or for /undo
                self._texts, self._images = [], []

    def _run_command(self, line: str) -> None:
        name, *rest = line.strip().split(maxsplit=1)
        if not (command := self._commands.get(name)):
            raise ValueError(f"there is no command {name}; see /help, or start with a space to send this as it is")
        if bool(rest) != bool(command.argument) and not command.argument.startswith("["):
            raise ValueError(f"{name} takes {command.argument or 'nothing after it'}")
        command.action("".join(rest))

    def _undo(self, _: str) -> None:
        if self._texts or self._images:
            self._texts, self._images = [], []
            logger.info("No file goes with your next message.")
        else:
            self._conversation.undo()
            logger.info("The last exchange is taken back.")

    def _clear(self, _: str) -> None:
        self._conversation.keep(0)
        self._texts, self._images = [], []
        logger.info("The conversation is cleared.")

    def _set_system(self, text: str) -> None:
        self._conversation.system = text or None

    def _read(self, name: str) -> None:
        self._texts.append(reading.read_text(reading.pasted_path(name)))
        logger.info("%s goes with your next message.", name)

    def _add_image(self, name: str) -> None:
        if not self._llm.reads_images:
            reason = text_only_reason(self._llm.metadata) or "it has no vision projector; see --mmproj"
            raise UnsupportedError(f"this model reads no images: {reason}")
        self._images.append(reading.read_image(reading.pasted_path(name)))
        logger.info("%s goes with your next message.", name)

    def _save(self, name: str) -> None:
        try:
            if (path := user_path(name)).exists():
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
            with atomic_write(path) as partial:
                partial.write_text(self._conversation.to_json(), "utf-8")
        except OSError as error:
            raise ValueError(f"cannot write {name}: {error.strerror}") from None
        logger.info("Wrote %s", name)

    def _help(self, _: str) -> None:
        lines = [f"{f'{name} {command.argument}':17}{command.help}" for name, command in self._commands.items()]
        self._terminal.write_stderr("\n".join([*lines, "", _KEYS, ""]))

    def _exit(self, _: str) -> None:
        raise typer.Exit
