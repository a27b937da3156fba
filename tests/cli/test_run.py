import subprocess
import sys
from functools import partial

import pytest

from bench.synthetic import Shape, write_model
from gpullm import LLM, SamplingParams
from gpullm.cli import logs
from gpullm.cli.progress import ProgressDisplay

PROMPT = "naïve\n東京"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    shape = Shape(2, 64, 96, heads=4, key_heads=2, vocabulary=900, context=64)
    return write_model(tmp_path_factory.mktemp("models") / "model.gguf", shape, "Q8_0")


@pytest.fixture
def gpullm(command_line):
    return partial(command_line, "run", "--device", "cpu")


def expected(path, **options):
    with LLM(path, device="cpu") as llm:
        return llm.generate(PROMPT, SamplingParams(max_tokens=12, **options)).text + "\n"


def test_only_the_text_goes_to_standard_output(path):
    command = [sys.executable, "-m", "gpullm", "run", path, "--device", "cpu", "-p", PROMPT, "-n", "12", "--temp", "0"]
    result = subprocess.run(command, capture_output=True, check=True)
    assert result.stdout.decode() == expected(path, temperature=0)
    assert b"cpu: 17 prompt tokens" in result.stderr


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--temp 3", {"temperature": 3}),
        ("--top-k 2", {"top_k": 2}),
        ("--top-p 0.3", {"top_p": 0.3}),
        ("--min-p 0.7", {"min_p": 0.7}),
        ("--stop w", {"stop": "w"}),
        ("--override-kv general.sampling.temp=float:0", {"temperature": 0}),
    ],
)
def test_each_flag_reaches_the_sampler(gpullm, path, flags, options):
    _, output, _ = gpullm("-m", path, "-p", PROMPT, "-n", 12, "--seed", 3, *flags.split())
    assert output == expected(path, seed=3, **options) != expected(path, seed=3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_or_pipe_may_come_from_any_editor(gpullm, path, tmp_path, encoding):
    (file := tmp_path / "prompt.txt").write_text(PROMPT + "\n", encoding, newline="\r\n")
    assert gpullm(path, "-f", file, "-n", 12, "--temp", 0)[1] == expected(path, temperature=0)
    assert gpullm(path, "-n", 12, "--temp", 0, stdin=file.read_bytes())[1] == expected(path, temperature=0)


@pytest.mark.cuda
def test_the_placement_flags_reach_the_model(gpullm, path, monkeypatch):
    loads = []
    monkeypatch.setattr(
        sys.modules["gpullm.cli.run"], "LLM", lambda *name, **options: loads.append(options) or LLM(*name, **options)
    )
    flags = "--device cuda -ngl 1 -ts 1 -ncmoe 2 --no-mmap --mlock --cache-type f32 -tb 3"
    status, _, errors = gpullm(path, "-p", "a", "-n", 1, *flags.split())
    names = "gpu_layers", "tensor_split", "cpu_experts", "mmap", "mlock", "kv_cache_type", "prefill_threads"
    assert [loads[0][name] for name in names] == [1, [1], 2, False, True, "f32", 3]
    assert (status, "cuda:0, cpu: 5 prompt tokens" in errors) == (0, True)


def test_a_full_context_is_reported(gpullm, path):
    status, _, errors = gpullm(path, "-p", PROMPT, "-c", 20, "--ignore-eos")
    assert status == 0
    assert "the context of 20 tokens is full" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.gguf -p a", "absent.gguf: no such file or folder"),
        ("{truncated} -p a", "truncated: it has"),
        (f"{__file__} -p a", "not a GGUF file"),
        ("{model} -p a --override-kv general.architecture=str:other", "unknown architecture 'other'"),
        ("{model} -p abcdefgh -c 8", "the prompt has 12 tokens, which leaves no room in the context of 8"),
        ("{model} -p a --device cuda:99", "CUDA cannot be used"),
        ("{model} -p a --top-p 2", "top_p must be at most 1"),
        ("{model} -p a --temp hot", "Invalid value for '--temp'"),
        ("{model} -p a -fa", "No such option: -fa"),
        ("{model} -p a --colour", "No such option"),
        ("{model} -p a --override-kv a=1", "KEY=TYPE:VALUE"),
        ("{model} -f absent.txt", "absent.txt"),
        ("{model} -f {model}", "neither UTF-8 nor UTF-16"),
        ("-p a", "give one model"),
        ("{model} -p a -ngl some", "--gpu-layers takes a number, all or auto"),
        ("{model} -p a -ngl 2", "gpu_layers is 2, but the device is cpu"),
        ("{model} -p a -ts 3,x", "--tensor-split takes numbers"),
        ("{model} -p a -ts 3,1", "one share for each device (cpu), not 2"),
        ("{model} -p a -cmoe -ncmoe 1", "not both"),
    ],
)
def test_a_mistake_is_one_clear_line(gpullm, path, tmp_path, arguments, message):
    (truncated := tmp_path / "truncated.gguf").write_bytes(path.read_bytes()[:-1000])
    status, output, errors = gpullm(*(word.format(model=path, truncated=truncated) for word in arguments.split()))
    assert status in (1, 2)
    assert output == ""
    assert errors.startswith("gpullm: error: ")
    assert errors.count("\n") == 1
    assert message in errors


def test_only_a_slow_stage_is_shown(monkeypatch, capsys):
    clock = iter([0, 0, 0.1, 1, 1, 2, 3])
    monkeypatch.setattr("gpullm.cli.progress.monotonic", lambda: next(clock))
    with logs.installed(), ProgressDisplay() as progress:
        for stage, total in (("Quick", 2), ("Slow", 3)):
            for done in range(total + 1):
                progress(stage, done, total)
    assert capsys.readouterr() == ("", "Slow ...\n")
