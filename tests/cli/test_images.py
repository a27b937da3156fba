"""Tests of `run --image` and of `/image` in a chat, on a tiny vision model."""

import json
import shlex
from functools import partial

import pytest

from gpullm import LLM, Chat, SamplingParams
from gpullm.cli import reading
from gpullm.images import InputImage
from tests.vision.checkpoints import picture

NAMES = "a.png", "it's b.jpg"


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for seed, name in enumerate(NAMES):
        picture(30, 14, seed).save(name)
    (tmp_path / "text.png").write_text("text")
    return list(map(InputImage, NAMES))


@pytest.fixture
def flags(vision_model):
    return vision_model, "-dev", "cpu", "-t", 1, "--cache-type", "f32"


@pytest.fixture
def chats(monkeypatch):
    """Record the chats that the model is given."""
    given, stream = [], LLM.stream
    monkeypatch.setattr(LLM, "stream", lambda llm, chat, params: given.append(chat) or stream(llm, chat, params))
    return given


@pytest.fixture
def chat(command_line, flags):
    def run(lines, *more):
        return command_line("chat", *flags, "--regex", "ok", *more, stdin=lines.replace(";", "\n").encode())

    return run


def test_run_answers_a_message_with_its_images(command_line, flags, vision_model):
    parts = [*({"type": "image", "image": name} for name in NAMES), {"type": "text", "text": "Why?"}]
    with LLM(vision_model, device="cpu", threads=1, kv_cache_type="f32") as llm:
        wanted = llm.generate(Chat([{"role": "user", "content": parts}]), SamplingParams(max_tokens=4, temperature=0))
    run = partial(command_line, "run", *flags, "-n", 4, "--temp", 0)
    status, output, errors = run("--image", NAMES[0], "--image", NAMES[1], "-p", "Why?")
    assert (status, output) == (0, wanted.text + "\n") and f"{wanted.usage.prompt_tokens} prompt tokens" in errors
    (projector,) = vision_model.parent.glob("mmproj*")
    assert run("--image", ",".join(NAMES), "-mm", projector, stdin=b"Why?")[1] == output


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("--image missing.png", "cannot read missing.png"),
        ("--image text.png", "text.png: the data is not a PNG"),
        ("--image a.png -i", "use `gpullm chat`"),
        ("--image a.png --no-mmproj", "leave out --no-mmproj"),
        ("--mmproj a.gguf --no-mmproj", "cannot be used with"),
        ("--mmproj missing.gguf", "missing.gguf"),
    ],
)
def test_a_mistake_is_one_line(refusal, flags, more, words):
    assert words in refusal("run", *flags, "-p", "Why?", "-lv", "error", *more.split())


def test_an_image_stays_with_its_message_through_undo_and_retry_and_in_a_saved_chat(chat, chats, images, tmp_path):
    lines = f"1;/image {NAMES[1]};2;/regen;/image a.png;/undo;3;/image a.png;4;/undo;5;/save saved"
    assert chat(lines, "--image", NAMES[0])[0] == 0
    assert [list(one.images) for one in chats] == [images[:1], images, images, images, [*images, images[0]], images]
    for name in NAMES:
        (tmp_path / name).unlink()
    assert Chat(json.loads((tmp_path / "saved").read_text())[:-1]) == chats[-1]


def test_a_full_context_forgets_an_image_with_its_exchange(chat, chats, images):
    _, _, errors = chat(f"/image a.png;1;/image {NAMES[1]};2", "-c", 72)
    assert "forgets the oldest 1 of 1" in errors and list(chats[-1].images) == images[1:]


def test_at_a_terminal_a_bad_file_is_reported_at_once_and_loses_nothing(chat, chats, images, monkeypatch):
    monkeypatch.setattr("gpullm.cli.terminal.is_piped", lambda: False)
    status, _, errors = chat("/image a.png;/image text.png;/image missing.png;/image .;1")
    assert (status, errors.count("error")) == (0, 3) and list(chats[0].images) == images[:1]
    assert "reads no images: it has no vision projector; see --mmproj" in chat("/image a.png", "--no-mmproj")[2]


def test_a_model_that_no_projector_fits_is_not_sent_to_look_for_one(refusal, small_model, images):
    chat = "chat", small_model, "--device", "cpu", "--chat-template", "{{ messages[0].content }}"
    for errors in (refusal(*chat, stdin=b"/image a.png"), refusal(*chat, "-p", "a", "--image", "a.png")):
        assert "gpullm runs this llama for text only" in errors and "mmproj" not in errors


def test_a_path_may_be_as_a_terminal_pastes_it(images, tmp_path):
    name = NAMES[1]
    for text in (name, f'"{name}"', shlex.quote(name), r"it\'s\ b.jpg", f"~/{name}", (tmp_path / name).as_uri()):
        assert reading.read_image(reading.pasted_path(text)) == images[1]
