import json

import pytest
import transformers

from tests.conversion.cases import CASES

TEXT = "An object’s value\n東京"


def test_the_tokens_are_shown_one_to_a_line(command_line, small_model):
    output = command_line("tokenize", small_model, "--show-count", stdin="é\r\n</s>\r\n".encode("utf-16"))[1]
    last = ["   198 -> b'\\xc3'", "   172 -> b'\\xa9'", "    13 -> '\\n'", "     2 -> '</s>'"]
    assert output.splitlines()[0] == "     1 -> '<s>'"
    assert output.splitlines()[4:] == [*last, "Total number of tokens: 8"]


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        ("", [1, 2]),
        ("--no-bos", [2]),
        ("--override-kv tokenizer.ggml.add_bos_token=bool:false", [2]),
        ("--no-parse-special", [1, *(3 + byte for byte in "▁</s>".encode())]),
    ],
)
def test_the_special_tokens(command_line, small_model, flags, ids):
    assert json.loads(command_line("tokenize", small_model, "-p", "</s>", "--ids", *flags.split())[1]) == ids


@pytest.mark.parametrize("name", ["llama3", "t5", "bert"])
def test_a_checkpoint_needs_no_weights(command_line, tmp_path, name):
    CASES[name].save(folder := tmp_path / name)
    (folder / "model.safetensors").unlink()
    output = command_line("tokenize", folder, "-p", TEXT, "--ids")[1]
    assert json.loads(output) == transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
