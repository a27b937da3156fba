"""Images through real chat templates."""

import pytest
from PIL import Image

from gpullm import Chat
from gpullm.chat import ChatTemplate
from gpullm.chat.generic_tools import with_generic_tools
from gpullm.chat.images import IMAGE_MARK, with_image_marks
from gpullm.tokenizers.sealing import unsealed
from gpullm.tokenizers.tokenizer import sealed
from tests.chat.test_templates import NAMES, TOOLS, call, opened, said, theirs

__all__ = ["opened"]

IMAGE = {"type": "image", "image": Image.new("RGB", (2, 2))}
PLACEHOLDERS = {"Qwen3.5-4B": "<|vision_start|><|image_pad|><|vision_end|>", "google-gemma-4-31B-it": "<|image|>"}


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_a_vision_model_s_template_writes_what_it_does_in_transformers(opened, name):
    (template, tokenizer), placeholder = opened(name), PLACEHOLDERS[name]
    messages = [
        said("system", "Be brief."),
        said("user", [IMAGE, text(" What is this? ")]),
        said("assistant", "Black."),
        said("user", [text(f"And {placeholder} these "), IMAGE, IMAGE]),
    ]
    chat = with_image_marks(Chat(messages, template_variables={"add_vision_id": True}))
    rendered = template.render(chat, sealed(tokenizer, placeholder))
    assert IMAGE_MARK.findall(rendered) == ["0", "1", "2"]
    assert unsealed(IMAGE_MARK.sub(placeholder, rendered)) == theirs(template, tokenizer, messages, add_vision_id=True)


@pytest.mark.parametrize("name", NAMES)
def test_every_template_keeps_the_images_of_users_and_tools_in_their_places(opened, name):
    template, tokenizer = opened(name)
    messages = [
        said("user", [text("Qa"), IMAGE]),
        said("user", [IMAGE, text("Qb")]),
        said("assistant", "", tool_calls=[call("abc123XYZ", {"city": "Bern"})]),
        said("tool", [text("Qc"), IMAGE, text("Qd")], tool_call_id="abc123XYZ"),
    ]
    chat = with_image_marks(Chat(messages, tools=TOOLS))
    for given in (chat, with_generic_tools(chat)):
        rendered = template.render(given, sealed(tokenizer, PLACEHOLDERS.get(name, "<image>")))
        numbered = IMAGE_MARK.sub(r"<\1>", rendered)
        assert all(part in numbered for part in ("Qa<0>", "<1>Qb", "Qc<2>Qd"))


def test_a_template_that_loses_an_image_is_an_error(opened):
    _, tokenizer = opened(NAMES[0])
    template = ChatTemplate("{% for message in messages %}{{ message.content[:12] }}{% endfor %}", tokenizer)
    with pytest.raises(ValueError, match="leaves out image 2 of 2"):
        template.render(with_image_marks(Chat([said("user", [IMAGE, text("A longer text"), IMAGE])])), "<image>")
    template.close()
