"""`gpullm chat`: a conversation, through the model's chat template."""

import errno
import json
import logging
import os
import re
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import typer
from typer import Option

from gpullm.cli import options, reading
from gpullm.cli.additions import Adapting, Drafting, Templating, chat_option
from gpullm.cli.conversation import Conversation
from gpullm.cli.progress import ProgressDisplay
from gpullm.cli.sampling import GenerationOptions, SamplerOptions
from gpullm.cli.terminal import Keyboard, Multiline, Screen
from gpullm.cli.timings import Tally
from gpullm.engine import Chunk
from gpullm.errors import Error, UnsupportedError
from gpullm.llm import LLM
from gpullm.sampling import SamplingParams
from gpullm.storage import user_path, written_atomically

logger = logging.getLogger(__name__)

_REASONING = {"auto": None, "on": True, "off": False, "low": "low", "medium": "medium", "high": "high"}
_KEYS = """Enter sends. Alt-Enter, or a backslash and Enter, starts a new line.
Up and Ctrl-R bring back earlier input, and Tab completes a command.
Ctrl-C stops a reply. At the prompt, Ctrl-C or Ctrl-D leaves."""


@options.with_shared
def chat(
    running: options.Running,
    templating: Templating,
    generation: GenerationOptions,
    samplers: SamplerOptions,
    adapting: Adapting,
    drafting: Drafting,
    system: Annotated[str | None, Option("-sys", "--system-prompt", help="In place of the template's own.")] = None,
    system_file: Annotated[Path | None, Option("-sysf", "--system-prompt-file", help="The same, from a file.")] = None,
    prompt: Annotated[str | None, Option("-p", "--prompt", help="Your first message.")] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="The same, from a file.")] = None,
    single_turn: Annotated[
        bool, Option("-st", "--single-turn", help="Answer -p, -f or all of standard input, and leave.")
    ] = False,
    multiline: Multiline = False,
    history_file: Annotated[Path | None, Option(help="Keep what you type in this file, for later chats.")] = None,
    context_shift: Annotated[bool, Option(help="Forget the oldest messages when the context fills.")] = True,
    show_timings: Annotated[bool, Option(help="Give the speed of each reply.")] = False,
    reasoning: Annotated[
        Literal["auto", "on", "off", "low", "medium", "high"],
        chat_option("-rea", "--reasoning", "--reasoning-effort", help="Whether the model thinks first, or how hard."),
    ] = "auto",
    chat_template_kwargs: Annotated[
        str | None, chat_option(metavar="JSON", help="Further variables for the template, as an object.")
    ] = None,
) -> None:
    """Talk with a model. Type /help there for the keys and the commands.

    From a pipe, each line is a message. Answers go to standard output, and reasoning to standard error.
    """
    name, keywords = running.name(), templating.keywords() | {"draft": drafting.draft}
    params = SamplingParams(**generation.keywords(), **samplers.keywords(), draft_tokens=drafting.draft_tokens)
    system = reading.either(system, system_file, "-sys or -sysf")
    first = reading.required_text(prompt, file) if single_turn else reading.either(prompt, file, "-p or -f")
    if single_turn and (multiline or history_file):
        raise typer.BadParameter("-mli and --history-file would have no effect with -st")
    variables = reading.json_object(chat_template_kwargs, "--chat-template-kwargs") if chat_template_kwargs else None
    if history_file:
        (history_file := user_path(history_file)).touch(0o600)  # which also fails now, and not at the first message
    screen = Screen()
    with ProgressDisplay(after_bar=screen.redraw) as progress, running.load(progress, name, **keywords) as llm:
        if llm.chat_template is None:
            raise UnsupportedError("this model has no chat template; give --chat-template-file, or use `gpullm run`")
        params = replace(params, adapters=adapting.load(llm))
        conversation = Conversation(llm, params, may_forget=context_shift, template_variables=variables)
        talk = _Talk(llm, conversation, screen, shows_timings=show_timings)
        conversation.system = system
        talk.set_reasoning(reasoning)
        if single_turn:
            talk.show(conversation.ask(first or ""))
        else:
            talk.hold(first, Keyboard(screen, is_multiline=multiline, history=history_file, commands=talk.names))


class _Command(NamedTuple):
    argument: str
    help: str
    act: Callable[[str], object]


class _Talk:
    """Reads messages and commands, and shows the replies."""

    def __init__(self, llm: LLM, conversation: Conversation, screen: Screen, *, shows_timings: bool) -> None:
        self._llm, self._conversation, self._shows_timings, self._screen = llm, conversation, shows_timings, screen
        self._attached: list[str] = []
        self._takes_commands = False
        self._commands = {
            "/regen": _Command("", "Answer the last message again", lambda _: self.show(conversation.ask_again())),
            "/continue": _Command(
                "", "Go on with a reply that was cut short", lambda _: self.show(conversation.go_on())
            ),
            "/undo": _Command("", "Take back the last message and its reply", self._undo),
            "/clear": _Command("", "Start afresh, with the same system prompt", self._clear),
            "/system": _Command("[TEXT]", "Set the system prompt, or go back to the template's", self._set_system),
            "/reasoning": _Command("MODE", f"Think first: {', '.join(_REASONING)}", self.set_reasoning),
            "/read": _Command("FILE", "Put a text file before the next message", self._attach),
            "/save": _Command("FILE", "Write the messages to a new file, as JSON", self._save),
            "/help": _Command("", "Show this", self._help),
            "/exit": _Command("", "Leave", self._exit),
        }
        self.names = list(self._commands)

    def hold(self, first: str | None, keyboard: Keyboard) -> None:
        """A person is told of a mistake and carries on. A pipe, whose later lines rest on it, does not."""

        def attempt(act: Callable[[str], None], text: str) -> None:
            try:
                act(text)
            except (KeyboardInterrupt, Error, ValueError) as error:
                if not keyboard.is_person:
                    raise
                if not isinstance(error, KeyboardInterrupt):
                    logger.error("%s", error)

        self._takes_commands = True
        if keyboard.is_person:
            logger.info("A context of %d tokens. /help lists the keys and the commands.", self._llm.context_length)
        if first:
            attempt(self._ask, first)
        while True:
            if keyboard.is_person:
                self._screen.aside("\n> ")
            if (text := keyboard.read()) is None:
                return
            if text.strip():
                attempt(self._obey if re.match(r"/[a-z]+(\s|$)", text) else self._ask, text)

    def show(self, reply: Generator[Chunk, None, None]) -> None:
        is_reasoning, has_begun = False, False
        try:
            with closing(reply):
                for chunk in reply:
                    self._screen.aside(chunk.reasoning, is_dim=True)
                    is_reasoning, has_begun = is_reasoning or bool(chunk.reasoning), True
                    if chunk.text and is_reasoning:
                        self._screen.end_line()
                        self._screen.aside("\n")
                        is_reasoning = False
                    self._screen.say(chunk.text)
        finally:
            if has_begun:
                self._screen.say("\n")
            self._screen.end_line()
        if chunk.finish_reason == "length":
            self._explain_cut(chunk)
        if self._shows_timings:
            (tally := Tally(self._llm)).add(chunk)
            logger.info("%s", tally.summary())

    def set_reasoning(self, mode: str) -> None:
        if mode not in _REASONING:
            raise ValueError(f"/reasoning takes one of {', '.join(_REASONING)}, not {mode!r}")
        if mode != "auto" and not self._conversation.heeds_reasoning():
            logger.warning("this model's template has no switch for reasoning, so %s changes nothing", mode)
        self._conversation.reasoning = _REASONING[mode]

    def _explain_cut(self, last: Chunk) -> None:
        assert last.usage
        if last.usage.prompt_tokens + last.usage.completion_tokens < self._llm.context_length:
            cause, way_on = "-n", "/continue goes on"
        elif self._conversation.can_forget:
            cause, way_on = "a full context", "/continue forgets older messages and goes on"
        else:
            cause, way_on = "a full context", "ask something else, /clear, or start again with a larger -c"
        is_hinted = self._takes_commands and (self._conversation.can_go_on or "/continue" not in way_on)
        logger.warning("the reply was cut short by %s%s", cause, f"; {way_on}" * is_hinted)

    def _ask(self, text: str) -> None:
        count = len(self._conversation.exchanges)
        try:
            self.show(self._conversation.ask("\n\n".join([*self._attached, text])))
        finally:
            if len(self._conversation.exchanges) > count:  # otherwise they wait for the next try, or for /clear
                self._attached = []

    def _obey(self, line: str) -> None:
        name, *rest = line.strip().split(maxsplit=1)
        if not (command := self._commands.get(name)):
            raise ValueError(f"there is no command {name}; see /help, or start with a space to send this as it is")
        if bool(rest) != bool(command.argument) and not command.argument.startswith("["):
            raise ValueError(f"{name} takes {command.argument or 'nothing after it'}")
        command.act("".join(rest))

    def _undo(self, _: str) -> None:
        self._conversation.undo()
        logger.info("The last exchange is taken back.")

    def _clear(self, _: str) -> None:
        self._conversation.keep(0)
        self._attached = []
        logger.info("The conversation starts afresh.")

    def _set_system(self, text: str) -> None:
        self._conversation.system = text or None

    def _attach(self, name: str) -> None:
        self._attached.append(reading.read_text(Path(name)))
        logger.info("%s goes with your next message.", name)

    def _save(self, name: str) -> None:
        try:
            if (path := user_path(name)).exists():
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
            with written_atomically(path) as partial:
                partial.write_text(json.dumps(self._conversation.messages, ensure_ascii=False, indent=2), "utf-8")
        except OSError as error:
            raise ValueError(f"cannot write {name}: {error.strerror}") from None
        logger.info("Wrote %s", name)

    def _help(self, _: str) -> None:
        lines = [f"{f'{name} {command.argument}':17}{command.help}" for name, command in self._commands.items()]
        self._screen.aside("\n".join([*lines, "", _KEYS, ""]))

    def _exit(self, _: str) -> None:
        raise typer.Exit
