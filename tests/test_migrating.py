"""Every name of ours in docs/migrating.md exists, and every call there fits its signature."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import gpullm
from gpullm import LLM, SamplingParams
from tests.engine.small import SHAPE
from tests.models.tiny import write_model
from tests.public_surface import pinned

PAGE = (Path(__file__).parents[1] / "docs/migrating.md").read_text("utf-8")
ROWS = [
    [re.findall("`(.*?)`", cell) for cell in line.split("|")[1:3]]
    for line in PAGE.partition("## llama-cpp-python")[2].splitlines()
    if line.startswith("|")
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "model.gguf", SHAPE, "Q8_0")


def test_our_names_exist_and_take_those_arguments(path):
    with LLM(path, device="cpu") as llm, llm.sequence() as sequence:
        params = SamplingParams(max_tokens=1)
        names = {name: getattr(gpullm, name) for name in gpullm.__all__} | {"llm": llm, "sequence": sequence}
        names |= {"completion": llm.generate("a", params), "chunk": next(llm.stream("a", params))}
        nodes = [node for _, ours in ROWS for code in ours for node in ast.walk(ast.parse(code))]
        for node in nodes:
            if isinstance(node, ast.Attribute):
                eval(ast.unparse(node), names)
            elif isinstance(node, ast.Call):
                signature = inspect.signature(eval(ast.unparse(node.func), names))
                signature.bind_partial(*node.args, **{keyword.arg: keyword.value for keyword in node.keywords})
    assert sum(isinstance(node, ast.Call) for node in nodes) > 80


def test_the_rope_keys_are_read(path, caplog):
    keys = {key: eval(value) for key, value in re.findall(r'"(\{arch\}\.[\w.]+)": ([^,}]+)', PAGE)}
    keys |= {f"{{arch}}.rope.scaling.{key}": 1.0 for key in re.findall(r"`(\w+)`", re.search("Beside it.*", PAGE)[0])}
    with LLM(path, device="cpu", metadata_overrides=keys) as llm:
        assert {key: llm.metadata[key.format(arch="llama")] for key in keys} == keys
    assert len(keys) == 8 and "no effect" not in caplog.text


def test_serve_has_the_flags_and_routes_of_llama_server_that_it_names():
    ours = {line.split()[3] for line in pinned() if line.startswith("$ gpullm serve ")}
    ours |= {line.split()[1] for line in pinned() if line.startswith(("GET ", "POST "))}
    named = {name for theirs, _ in ROWS for name in theirs if name[0] in "-/"}
    assert len(named) > 40 and named <= ours
