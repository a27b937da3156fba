"""Fixtures for saved checkpoints and their conversions."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from gpullm.conversion.convert import convert, convert_mmproj
from gpullm.conversion.recoding import Options
from gpullm.files.checkpoint import Checkpoint
from gpullm.progress import no_progress
from tests.conversion.cases import CASES, HEADS
from tests.conversion.vocabularies import BYTE_LEVEL
from tests.vision import checkpoints

WITH_TOWERS = {f"{name}+vision": case for name, case in checkpoints.CASES.items()}
_ALL = CASES | HEADS | WITH_TOWERS


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Return a function from a case's name to its folder and its model, which no test may change."""

    @cache
    def save(name):
        folder = tmp_path_factory.mktemp(name) / "model"
        return folder, _ALL[name].save(folder)

    return save


@pytest.fixture(scope="session")
def ours(saved):
    @cache
    def converted(name, mix="F32", *, mmproj=False):
        folder = saved(name)[0]
        path = folder.with_name(f"{'mmproj-' * mmproj}{mix}.gguf")
        (convert_mmproj if mmproj else convert)(Checkpoint(folder), path, mix, Options(threads=1), no_progress)
        return path

    return converted


@pytest.fixture(scope="session")
def theirs(saved):
    """Return a function from a case's name to the F32 file that llama.cpp's converter makes of it."""
    if not (source := os.environ.get("GPULLM_TEST_LLAMA_CPP")):
        pytest.skip("GPULLM_TEST_LLAMA_CPP is not set")
    command = [sys.executable, Path(__file__).with_name("llama_cpp_converter.py"), source]

    @cache
    def converted(name, *, mmproj=False):
        if name == "mpnet":
            pytest.skip("llama.cpp has no MPNet")
        folder = saved(name)[0]
        path = folder.with_name(f"{'mmproj-' * mmproj}llama.cpp.gguf")
        vocabulary = {"roberta": "gpt-2", "modern-bert": "gpt-2"}.get(_ALL[name].vocabulary, _ALL[name].vocabulary)
        pre_tokenizer = vocabulary if vocabulary in BYTE_LEVEL else "default"
        print(json.dumps([str(folder), str(path), pre_tokenizer]), file=converter.stdin, flush=True)
        if error := json.loads(converter.stdout.readline()):
            pytest.fail(error)
        return path

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as converter:
        yield converted
