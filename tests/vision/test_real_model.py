"""SmolVLM from the hub, against transformers."""

import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from PIL import Image, ImageDraw

from gpullm import LLM, Chat, SamplingParams

pytestmark = [pytest.mark.hub, pytest.mark.slow]

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"


def drawing(width, height, colour, word):
    draw = ImageDraw.Draw(picture := Image.new("RGB", (width, height), "white"))
    side = min(width, height)
    draw.circle((side / 2, side / 2), side / 3, colour)
    draw.text((width - side / 20, height - side / 20), word, "black", anchor="rd", font_size=side / 4)
    return {"type": "image", "image": picture}


def chat(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]}]


# Each tile takes the two engines several seconds, so the longest edge is 512 or 1,024 here, and not the usual 2,048.
QUICK = [
    (512, chat("Compare", drawing(300, 300, "blue", "Sky"), "with", drawing(97, 640, "green", "Up"))),
    (1024, chat(drawing(1300, 330, "red", "Stop 42"), "Describe the image.")),
]
FULL_SIZE = [
    (2048, chat(drawing(1600, 1200, "red", "Hello"), "Describe the image.")),
    (2048, chat(drawing(37, 37, "purple", "A"), "What colour is the circle?")),
    (2048, chat("Compare", drawing(901, 223, "blue", "Sky"), "with", drawing(750, 3001, "green", "Up"))),
]


@pytest.fixture(scope="module")
def folder():
    return huggingface_hub.snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "*.safetensors"])


@pytest.fixture(params=["our converter", "llama.cpp's converter"])
def model(request, folder, tmp_path):
    if request.param == "our converter":
        return f"{folder}:F32"
    if not (source := os.environ.get("GPULLM_TEST_LLAMA_CPP")):
        pytest.skip("GPULLM_TEST_LLAMA_CPP is not set")
    command = [sys.executable, Path(source, "convert_hf_to_gguf.py"), folder, "--outtype", "f32", "--outfile"]
    subprocess.run([*command, tmp_path / "model.gguf"], check=True)
    subprocess.run([*command, tmp_path / "mmproj-model.gguf", "--mmproj"], check=True)
    return tmp_path / "model.gguf"


def test_smolvlm_says_what_transformers_says(folder, model):
    original = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    for edge, messages in FULL_SIZE if os.environ.get("GPULLM_TEST_FULL_IMAGES") else QUICK:
        images = [part["image"] for part in messages[0]["content"] if part["type"] == "image"]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        given = processor(text=text, images=[images], size={"longest_edge": edge}, return_tensors="pt")
        expected = original.generate(**given, do_sample=False, max_new_tokens=24)[0, given.input_ids.shape[1] :]
        limit = {512: 64, 1024: 3 * 64, 2048: None}[edge]
        with LLM(model, device="cpu", kv_cache_type="f32", context_length=2048, image_max_tokens=limit) as llm:
            completion = llm.generate(Chat(messages), SamplingParams(temperature=0, max_tokens=24))
        assert completion.usage.prompt_tokens == given.input_ids.shape[1]
        assert completion.tokens == expected.tolist()
