"""Reading Modelfiles, and what a preset does to a loaded model."""

import random
from dataclasses import replace

import numpy as np
import pytest

from gpullm import LLM, Chat, ModelError, Preset, SamplingParams, store
from tests.engine.small import SHAPE, lora_tensors, write_lora
from tests.store.conftest import JINJA

TEXT = '''\
# A comment
from ../model.gguf

  SYSTEM """Say "café".
# Not a comment
"""
PARAMETER temperature 0.5
PARAMETER\ttemperature  1
PARAMETER stop " User:"
PARAMETER stop <|end|>
PARAMETER num_gpu 0
MESSAGE user Is it "so"?
MESSAGE assistant "Yes,
it is."
REQUIRES 0.14.0'''
PRESET = Preset(
    system='Say "café".\n# Not a comment\n',
    parameters={"temperature": 1.0, "stop": (" User:", "<|end|>"), "num_gpu": 0},
    messages=({"role": "user", "content": 'Is it "so"?'}, {"role": "assistant", "content": "Yes,\nit is."}),
)
QUESTION = {"role": "user", "content": "Q"}


@pytest.fixture
def modelfile(tmp_path, weights):
    (tmp_path / "model.gguf").symlink_to(weights)
    (tmp_path / "sub").mkdir()

    def write(text, name="Modelfile", encoding="utf-8"):
        (path := tmp_path / "sub" / name).write_bytes(text.encode(encoding))
        return path

    return write


@pytest.mark.parametrize(
    ("encoding", "newline", "name"),
    [
        ("utf-8", "\n", "Modelfile"),
        ("utf-8-sig", "\r\n", "Modelfile.txt"),
        ("utf-16", "\r\n", "mario"),
        ("utf-8", "\r", "m"),
    ],
)
def test_a_modelfile_is_read_however_it_was_saved(modelfile, weights, encoding, newline, name):
    model = store.resolve(modelfile(TEXT.replace("\n", newline), name, encoding))
    assert (model.preset, model.path.resolve(), model.size) == (PRESET, weights, weights.stat().st_size)


def test_the_text_of_a_preset_reads_back_as_it(modelfile):
    draw = random.Random(0)
    pieces = ['"', '""', "\n", " ", "\t", "#", "a", "é", "\nFROM x", "\nPARAMETER seed 1\n"]
    for _ in range(200):
        system, stop, content = ("".join(draw.choices(pieces, k=draw.randint(1, 5))) for _ in range(3))
        preset = replace(PRESET, system=system, parameters={"stop": [stop]}, messages=[QUESTION | {"content": content}])
        read = store.resolve(modelfile(preset.modelfile("../model.gguf"))).preset
        assert read.parameters.keys() == {"stop"}
        assert read == preset or any('"""' in text for text in (system, stop, content))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SYSTEM hi", "no FROM line"),
        ("FROM absent.gguf", r"FROM .*sub/absent\.gguf: no such file"),
        ("FROM llama9", "FROM llama9: no such file or folder, and Ollama has no such model"),
        ("FROM Modelfile", "leads back to itself"),
        ("FROM ../model.gguf\nFROM ../model.gguf", "must name one model"),
        ("FROM x\n\nRUN ls", "line 3: 'RUN' is not one of FROM"),
        ('FROM x\nSYSTEM """open\nMESSAGE user a', 'line 2: the """ that opens this SYSTEM is never closed'),
        ("FROM x\nPARAMETER stop", "line 2: PARAMETER stop has no value"),
        ("FROM x\nPARAMETER temp 1", "line 2: there is no parameter 'temp'"),
        ("FROM x\nPARAMETER temperature 0,5", "line 2: temperature takes a number, not '0,5'"),
        ("FROM x\nPARAMETER top_p 7", "top_p must be"),
        ("FROM x\nPARAMETER temperature nan", "temperature must be"),
        ("FROM x\nMESSAGE robot hi", "line 2: a MESSAGE's role"),
        ("FROM x\nADAPTER absent.gguf", r"line 2: .*absent\.gguf: no such adapter file"),
        pytest.param("FROM x\nADAPTER " + "a" * 300, "line 2: .*no such adapter file", id="long-adapter"),
        pytest.param("FROM ../model.gguf\nFROM ./" + "a" * 300, "must name one model", id="long-projector"),
        pytest.param("FROM " + "a" * 5000, "line 1: FROM takes one line of 1 to 4,096", id="long-model"),
        ('FROM "a.gguf\nSYSTEM "b"', "line 1: FROM takes one line"),
        ('FROM x\nADAPTER ""', "line 2: ADAPTER takes one line"),
        ("FROM x\nSYSTEM café", "save it as UTF-8"),
    ],
)
def test_a_mistake_is_named(modelfile, text, message):
    with pytest.raises(ModelError, match=f"Modelfile: .*{message}"):
        store.resolve(modelfile(text, encoding="latin-1"))


def test_from_never_means_the_working_directory(modelfile, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match="no such file"):
        store.resolve(modelfile("FROM model.gguf"))


def test_a_modelfile_overrides_the_one_that_it_is_from(modelfile):
    modelfile(TEXT, "base")
    preset = store.resolve(modelfile("FROM base\nPARAMETER stop END\nMESSAGE user Q")).preset
    assert preset == replace(PRESET, parameters={**PRESET.parameters, "stop": ("END",)}, messages=(QUESTION,))


def test_its_values_are_defaults_under_the_caller_s(modelfile, weights, caplog):
    settings = {"temperature": 1.5, "top_k": 200, "seed": 7, "max_tokens": 12}
    with LLM(weights, device="cpu") as plain:
        assert not plain.preset
        expected = plain.generate("a", SamplingParams(**settings))
        others = [plain.generate("a", SamplingParams(**settings | x)).tokens for x in ({"seed": 8}, {"temperature": 0})]
    stop = next(letter for letter in expected.text[3:] if letter.isalnum())
    lines = [f"PARAMETER {name.replace('max_tokens', 'num_predict')} {value}" for name, value in settings.items()]
    lines += [f"PARAMETER stop {stop}", "PARAMETER num_ctx 48", "PARAMETER num_gpu 0", "SYSTEM S", "MESSAGE user A"]
    with LLM(modelfile("\n".join(["FROM ../model.gguf", *lines, "MESSAGE assistant B"])), device="cpu") as llm:
        assert "no effect here: num_gpu" in caplog.text
        assert (llm.context_length, llm.chat_template, llm.preset.parameters["num_predict"]) == (48, JINJA, 12)
        assert llm.generate("a").text == expected.text.partition(stop)[0]
        own = [SamplingParams(stop="never", **x) for x in ({}, {"seed": 8}, {"temperature": 0}, {"max_tokens": 2})]
        results = [one.tokens for one in llm.generate_batch(["a"] * 4, own)]
        assert results == [expected.tokens, *others, expected.tokens[:2]]
        assert llm.render(Chat([QUESTION])) == "<system>S<user>A<assistant>B<user>Q<assistant>"
        own_system = Chat([{"role": "system", "content": "T"}, QUESTION])
        assert llm.render(own_system) == "<system>T<user>A<assistant>B<user>Q<assistant>"
        with pytest.raises(TypeError):
            llm.preset.parameters["seed"] = 1


@pytest.mark.parametrize(
    ("options", "length"), [({}, SHAPE.context), ({"context_length": 80}, 80), ({"cache_tokens": 32}, 32)]
)
def test_num_ctx_yields_to_the_trained_length_and_to_the_caller(modelfile, options, length):
    with LLM(modelfile("FROM ../model.gguf\nPARAMETER num_ctx 4096"), device="reference", **options) as llm:
        assert llm.context_length == length


def test_its_adapter_is_in_every_request(modelfile, weights, tmp_path):
    lora = write_lora(tmp_path / "sub/lora.gguf", lora_tensors(SHAPE))
    with LLM(weights, device="reference") as plain:
        bare, expected = plain.score("abc"), plain.score("abc", adapters=[plain.load_adapter(lora)])
    with LLM(modelfile("FROM ../model.gguf\nADAPTER lora.gguf"), device="reference") as llm:
        np.testing.assert_array_equal(llm.score("abc"), expected)
    assert not np.allclose(bare, expected)
