import json
import os
import signal
import sys
from functools import partial

import pexpect
import pytest

from gpullm import LLM, Chunk
from gpullm.cli import reading

TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{{ mark }}{% if enable_thinking is false %}-{% endif %}{% endif %}"
)


@pytest.fixture
def flags(small_model):
    return "chat", small_model, "-dev", "cpu", "--chat-template", TEMPLATE


@pytest.fixture
def chat(command_line, flags):
    """Return a chat command that answers `ok` to everything."""
    return partial(command_line, *flags, "--regex", "ok")


@pytest.fixture
def as_if_unconstrained(monkeypatch):
    """Allow /continue despite the regex, which is only there to make the replies known."""
    monkeypatch.setattr("gpullm.cli.conversation.Conversation.can_continue", True)


@pytest.fixture
def prompts(monkeypatch):
    """Record the prompts that the model is given, with a bar for each newline."""
    given, stream = [], LLM.stream

    def watched(llm, chat, params):
        given.append(llm.render(chat).replace("\n", "|"))
        return stream(llm, chat, params)

    monkeypatch.setattr(LLM, "stream", watched)
    return given


def test_each_line_of_a_pipe_is_a_message(chat, prompts):
    status, output, _ = chat("-sys", "S", "-p", "/1", stdin="2\\\r\né\r\n\r\n/a/b\r\n".encode("utf-16"))
    assert (status, output, len(prompts)) == (0, "ok\n" * 3, 3)
    assert prompts[-1] == "s:S|u:/1|a:ok|u:2|é|a:ok|u:/a/b|a:"


def test_a_reply_under_a_constraint_is_not_continued(chat):
    status, _, errors = chat("-n", 1, stdin=b"1\n/continue\n")
    assert status == 1 and "cannot be continued" in errors and "/continue goes on" not in errors


def test_a_name_that_only_looks_like_a_home_is_a_missing_file(refusal, flags):
    assert "cannot read ~$notes.txt" in refusal(*flags, "-f", "~$notes.txt")


def test_a_pipe_that_is_not_read_is_warned_of(monkeypatch, caplog):
    reader, writer = os.pipe()
    with os.fdopen(reader) as pipe, os.fdopen(writer, "w") as source:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert reading.required_text("given", None) == "given" and not caplog.text
        print("more", file=source, flush=True)
        assert reading.required_text("given", None) == "given" and "is not read" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_short_line_is_read_while_the_pipe_is_still_open(monkeypatch, encoding):
    reader, writer = os.pipe()
    with os.fdopen(reader) as pipe, os.fdopen(writer, "wb", buffering=0) as source:
        monkeypatch.setattr(sys, "stdin", pipe)
        source.write("a\n".encode(encoding))
        assert next(reading.piped_lines()) == "a"


def test_a_single_turn_takes_the_whole_pipe(chat, prompts):
    assert chat("-st", "--chat-template-kwargs", '{"mark": "!"}', stdin=b"1\n/exit\n")[:2] == (0, "ok\n")
    assert prompts == ["u:1|/exit|a:!"]


def test_the_files_may_come_from_any_editor(command_line, small_model, prompts, tmp_path):
    files = {"--chat-template-file": TEMPLATE + "\n", "-sysf": "é\nS\n", "-f": "1\n2\n"}
    for flag, text in files.items():
        (tmp_path / flag).write_text(text, "utf-16", newline="\r\n")
    named = [word for flag in files for word in (flag, tmp_path / flag)]
    command_line("chat", small_model, "-dev", "cpu", "-n", 1, *named)
    assert prompts == ["s:é|S|u:1|2|a:"]


@pytest.mark.parametrize(
    ("lines", "last"),
    [
        ("1;2;/regen;/regen", "u:1|a:ok|u:2|a:"),
        ("1;2;/undo;3", "u:1|a:ok|u:3|a:"),
        ("/system S;1;/clear;2", "s:S|u:2|a:"),
        ("/system S;/system;1", "u:1|a:"),
        ("/reasoning off;1", "u:1|a:-"),
        ("1;/continue;2", "u:1|a:okok|u:2|a:"),
        (" /exit;/exit;2", "u: /exit|a:"),
        ("/read note.txt;1;2", "u:N||1|a:ok|u:2|a:"),
    ],
)
def test_the_commands(chat, prompts, lines, last, tmp_path, monkeypatch, as_if_unconstrained):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "note.txt").write_text("N\n")
    assert chat(stdin=lines.replace(";", "\n").encode())[0] == 0
    assert prompts[-1] == last


def test_reasoning_is_shown_apart_and_saved(command_line, flags, monkeypatch, tmp_path):
    chunks = Chunk(text="", tokens=[], reasoning="Hm\x1b"), Chunk(text="Yes", tokens=[], finish_reason="stop")
    monkeypatch.setattr(LLM, "stream", lambda *_: (chunk for chunk in chunks))
    status, output, errors = command_line(*flags, stdin=f"1\n/save {tmp_path / 'saved'}\n".encode())
    assert (status, output, "Hm\\x1b\n" in errors) == (0, "Yes\n", True)
    reply = {"role": "assistant", "content": "Yes", "reasoning_content": "Hm\x1b"}
    assert json.loads((tmp_path / "saved").read_text()) == [{"role": "user", "content": "1"}, reply]


def test_a_switch_that_the_template_lacks_is_reported(chat):
    assert "no switch" not in chat("--reasoning", "off")[2]
    assert "no switch for reasoning" in chat("--reasoning", "off", "--chat-template", "{{ messages[0].content }}")[2]


def test_a_full_context_forgets_the_oldest_exchanges_and_says_so(chat, prompts):
    lines = "\n".join("123456789").encode()
    status, output, errors = chat("-sys", "S", stdin=lines)
    assert (status, output) == (0, "ok\n" * 9)
    assert "forgets the oldest 2 of 4 exchanges" in errors
    assert prompts[4] == "s:S|u:3|a:ok|u:4|a:ok|u:5|a:"
    status, _, errors = chat("--no-context-shift", stdin=lines)
    assert (status, "the context is 64; use /clear" in errors) == (1, True)


def test_a_reply_that_is_cut_short_says_how_to_go_on(chat, as_if_unconstrained):
    _, output, errors = chat("-n", 1, "--show-timings", stdin=b"1")
    assert output == "o\n"
    assert "cut short by -n; /continue" in errors
    assert "1 generated" in errors
    assert "full context; ask something else" in chat("--regex", "0{99}", stdin=b"1")[2]
    assert "full context; /continue forgets" in chat("--regex", "0{30}", stdin=b"1\n2")[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/regen", "nothing has been said yet"),
        ("/quit", "there is no command /quit"),
        ("/read", "/read takes FILE"),
        ("/clear all", "/clear takes nothing"),
        ("/reasoning hard", "one of auto, on, off"),
        (f"/save {__file__}", "File exists"),
        ("a" * 64, "the context is 64; say less"),
    ],
)
def test_a_mistake_ends_a_pipe(refusal, flags, line, message):
    assert message in refusal(*flags, stdin=f"{line}\nmore\n".encode())


def test_a_template_is_needed(refusal, small_model):
    assert "no chat template" in refusal("chat", small_model, "-dev", "cpu")
    assert "the text of a Jinja template" in refusal("chat", small_model, "--chat-template", "chatml")


def test_in_a_terminal(flags, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    endless = "--regex", "0+", "--ignore-eos", "-c", 1 << 17, "--history-file", tmp_path / "history"
    arguments = ["-m", "gpullm", *map(str, flags + endless), "-t", "1"]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job would pass on ignoring it
    with pexpect.spawn(sys.executable, arguments, encoding="utf-8", timeout=120, preexec_fn=heed) as terminal:
        terminal.delaybeforesend = None

        def enter(keys):
            terminal.expect_exact("\x1b[?2004h")  # the editor has the keyboard
            terminal.send(keys)

        for keys in ("one\\\rtwo\x1b\rthree\r", "\x1b[A\r"):  # and then the same again, from the history
            enter(keys)
            terminal.expect_exact("00000000")
            terminal.sendintr()
        enter("/oops\r")
        terminal.expect_exact("there is no command")
        enter(f"/save {tmp_path / 'saved'}\r")
        enter("\x03")
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 130
    contents = [message["content"] for message in json.loads((tmp_path / "saved").read_text())]
    assert [content.strip("0") or content[:8] for content in contents] == ["one\ntwo\nthree", "00000000"] * 2
    assert "+one\n+two\n+three\n" in (tmp_path / "history").read_text()
