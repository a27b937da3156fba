import json
import math
import re
import subprocess
import sys
from dataclasses import fields
from functools import lru_cache, partial

import numpy as np
import pytest
import safetensors.numpy

from gpullm import LLM, SamplingParams, Tokenizer, TokenSequence
from gpullm.cli import logs
from gpullm.cli.progress import ProgressDisplay
from gpullm.cli.sampling import SamplerOptions
from gpullm.files import GgufFile
from gpullm.sampling.params import SAMPLER_PARAMETERS
from tests.cli.conftest import SHAPE
from tests.engine import small
from tests.models import tiny

PROMPT = "naïve\n東京"


@pytest.fixture
def path(small_model):
    return small_model


@pytest.fixture
def gpullm(command_line):
    return partial(command_line, "run", "--device", "cpu")


def expected(path, prompt=PROMPT, context=None, adapters=(), **options):
    with LLM(path, device="cpu", context_length=context) as llm:
        loaded = [llm.load_adapter(file, scale=scale) for file, scale in adapters]
        return llm.generate(prompt, SamplingParams(**{"max_tokens": 12, **options}, adapters=loaded)).text + "\n"


usual = lru_cache(expected)


def saved_tokens(cache):
    return GgufFile(cache).data("tokens").view("i4").tolist()


def saved_text(path, cache):
    return Tokenizer.from_file(path).decode(saved_tokens(cache), special=True)


def test_only_the_text_goes_to_standard_output(path):
    command = [sys.executable, "-m", "gpullm", "run", path, "--device", "cpu", "-p", PROMPT, "-n", "12", "--temp", "0"]
    result = subprocess.run(command, capture_output=True, check=True)
    assert result.stdout.decode() == usual(path, temperature=0)
    assert b"cpu: 17 prompt tokens" in result.stderr


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--temp 3", {"temperature": 3}),
        ("--top-k 2", {"top_k": 2}),
        ("--top-p 0.3", {"top_p": 0.3}),
        ("--min-p 0.7", {"min_p": 0.7}),
        ("--stop w", {"stop": "w"}),
        ("--typical 0.2", {"typical_p": 0.2}),
        ("--top-nsigma 0.3", {"top_n_sigma": 0.3}),
        ("--top-p 0 --min-keep 3", {"top_p": 0, "min_keep": 3}),
        ("--repeat-penalty 0.01 --repeat-last-n 3", {"repeat_penalty": 0.01, "repeat_last_n": 3}),
        ("--xtc-probability 1 --xtc-threshold 0.03", {"xtc_probability": 1, "xtc_threshold": 0.03}),
        ("--dynatemp-range 0.7 --dynatemp-exp 2", {"dynatemp_range": 0.7, "dynatemp_exponent": 2}),
        ("--mirostat 2 --mirostat-ent 7 --mirostat-lr 0.5", {"mirostat": 2, "mirostat_tau": 7, "mirostat_eta": 0.5}),
        ("--sampler-seq t", {"samplers": "t"}),
        ("-l 300+5.5 -l 301-inf", {"logit_bias": {300: 5.5, 301: -math.inf}}),
        ("--regex [a-z]{9}", {"regex": "[a-z]{9}"}),
        ("--grammar root::=[0-9]+", {"grammar": "root::=[0-9]+"}),
        ('-j {"enum":[1,2]}', {"json_schema": {"enum": [1, 2]}}),
        ("--override-kv general.sampling.temp=float:0", {"temperature": 0}),
    ],
)
def test_each_flag_reaches_the_sampler(gpullm, path, flags, options):
    _, output, _ = gpullm("-m", path, "-p", PROMPT, "-n", 12, "--seed", 3, *flags.split())
    assert output == expected(path, seed=3, **options) != usual(path, seed=3)


@pytest.mark.parametrize(
    ("bom", "encoding"), [("", "utf-8"), *(("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be"))]
)
def test_a_prompt_file_or_pipe_may_come_from_any_editor(gpullm, path, tmp_path, bom, encoding):
    (file := tmp_path / "prompt.txt").write_text(bom + PROMPT + "\n", encoding, newline="\r\n")
    assert gpullm(path, "-f", file, "-n", 12, "--temp", 0)[1] == usual(path, temperature=0)
    assert gpullm(path, "-n", 12, "--temp", 0, stdin=file.read_bytes())[1] == usual(path, temperature=0)


@pytest.mark.cuda
def test_the_placement_flags_reach_the_model(gpullm, path, monkeypatch):
    loads = []
    monkeypatch.setattr(
        sys.modules["gpullm.cli.options"],
        "LLM",
        lambda *name, **options: loads.append(options) or LLM(*name, **options),
    )
    flags = "--device cuda -ngl 1 -ts 1 -ncmoe 2 --no-mmap --mlock -ctk f32 -ctv f16 -tb 3 --deterministic"
    flags += " --numa isolate --expert-cache 0 -ot attn_q=CPU -ot attn_k=CUDA0,attn_v=CPU --repack"
    status, _, errors = gpullm(path, "-p", "a", "-n", 1, *flags.split())
    names = "gpu_layers", "tensor_split", "cpu_experts", "mmap", "mlock", "key_cache_type", "prefill_threads"
    assert [loads[0][name] for name in names] == [1, [1], 2, False, True, "f32", 3]
    assert (loads[0]["deterministic"], loads[0]["numa"], loads[0]["expert_cache"]) == (True, "isolate", 0)
    assert (loads[0]["value_cache_type"], loads[0]["repack"]) == ("f16", True)
    assert loads[0]["override_tensor"] == "attn_q=CPU,attn_k=CUDA0,attn_v=CPU"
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
        ("{model} -p a --rope-scale 2 --rope-freq-scale 0.5", "not both"),
        ("{model} -p a --special --image a.png", "--image takes no --special"),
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
        ("{model} -p a -ctk q8_0 -ctv q4_k", "value_cache_type must be one of"),
        ("{model} -p a -l 5", "--logit-bias takes a token's id and a bias"),
        ("{model} -p a -l 900+1", "900"),
        ("{model} -p a -j [1]", "--json-schema must be a JSON object"),
        ("{model} -p a -j nothing", "--json-schema is not valid JSON"),
        ("{model} -p a --regex a --grammar b", "cannot be used together"),
        ("{model} -p a --regex a --regex-file b", "not both"),
        ("{model} -p a --lora absent.gguf", "absent.gguf: no such adapter file"),
        ("{model} -p a --lora-scaled {model}", "FILE:SCALE"),
        ("{model} -p a --lora {model}", "neither a LoRA adapter nor a control vector"),
        ("{model} -p a --draft-max 3", "needs a draft"),
        ("{model} -p a --draft-max 3 -md none", "needs a draft"),
        ("{model} -p a --spec-type draft-mtp", "no multi-token prediction head"),
        ("{model} -p a --spec-type draft-simple", "needs a model"),
        ("{model} -p a --spec-type ngram-mod -md mtp", "contradicts"),
        ("{model} -p a --spec-type draft-eagle3", "must be none, draft-mtp"),
        ("{model} -p a --in-prefix b", "need -i"),
        ("{model} -p a -r <s>", "has a control token"),
        ("{model} -p a --keep 3 --no-context-shift", "no effect"),
        ("{model} -p a --prompt-cache-all", "give --prompt-cache FILE"),
        ("{model} -p a --prompt-cache absent --prompt-cache-ro", "missing or empty"),
        ("{model} -p a --prompt-cache .", "not a regular file"),
        ("{model} -p a --prompt-cache {model}", "not a state file"),
        ("{model} -p a --prompt-cache absent -gan 2", "self-extend"),
    ],
)
def test_a_mistake_is_one_clear_line(refusal, path, tmp_path, arguments, message):
    (truncated := tmp_path / "truncated.gguf").write_bytes(path.read_bytes()[:-1000])
    words = (word.format(model=path, truncated=truncated) for word in arguments.split())
    assert message in refusal("run", "--device", "cpu", *words)


def test_only_a_slow_stage_is_shown(monkeypatch, capsys):
    clock = iter([0, 0, 0.1, 1, 1, 2, 3])
    monkeypatch.setattr("gpullm.cli.progress.monotonic", lambda: next(clock))
    with logs.installed(), ProgressDisplay() as progress:
        for stage, total in (("Quick", 2), ("Slow", 3)):
            for done in range(total + 1):
                progress(stage, done, total)
    assert capsys.readouterr() == ("", "Slow ...\n")


def test_every_sampler_has_a_flag():
    assert SAMPLER_PARAMETERS.keys() == {field.name for field in fields(SamplerOptions)}
    assert SamplerOptions(dry_sequence_breakers=["none"]).keywords()["dry_sequence_breakers"] == ()


def test_a_value_may_look_like_a_flag(gpullm, path):
    assert gpullm(path, "-p", "-fa", "-r", "-end", "-n", 12, "--temp", 0)[1] == expected(path, "-fa", temperature=0)


def test_backslashes_are_escapes_only_on_request(gpullm, path):
    for flags, prompt in (([], r"a\nb\\n\d"), (["-e"], "a\nb\\n\\d")):
        assert gpullm(path, "-p", r"a\nb\\n\d", "-n", 12, "-s", 1, *flags)[1] == expected(path, prompt, seed=1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("--grammar-file", '# a comment\nroot ::= quote "é" quote\nquote ::= "\\""\n'),
        ("-jf", json.dumps({"const": "é"}, indent=1, ensure_ascii=False)),
        ("--regex-file", '"é"\n'),
    ],
)
def test_a_constraint_s_file_may_come_from_any_editor(gpullm, path, tmp_path, encoding, flag, text):
    (file := tmp_path / "constraint").write_text(text, encoding, newline="\r\n")
    assert gpullm(path, "-p", "a", flag, file)[1] == '"é"\n'


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252"])
def test_another_encoding_is_refused_and_not_misread(refusal, path, encoding):
    text = "naïve" if encoding == "cp1252" else "plain"
    assert "save it as UTF-8" in refusal("run", path, stdin=text.encode(encoding))


def test_a_lora_may_be_peft_s_folder(gpullm, path, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 8}')
    down, up = np.random.default_rng(0).standard_normal((2, 4, 64), np.float32)
    stem = "base_model.model.model.layers.0.self_attn.o_proj"
    arrays = {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up.T.copy()}
    safetensors.numpy.save_file(arrays, tmp_path / "adapter_model.safetensors")
    output = gpullm(path, "-p", PROMPT, "-n", 12, "--temp", 0, "--lora-scaled", f"{tmp_path}:0.5")[1]
    assert output == expected(path, adapters=[(tmp_path, 0.5)], temperature=0) != usual(path, temperature=0)


def test_adapters_add_up_with_their_scales(gpullm, path, tmp_path):
    lora = small.write_lora(tmp_path / "with,comma.gguf", small.lora_tensors(SHAPE))
    vector = small.write_control_vector(tmp_path / "vector.gguf", SHAPE)
    cases = {
        ("--lora", lora): [(lora, 1)],
        ("--lora-scaled", f"{lora}:2", "--control-vector", vector): [(lora, 2), (vector, 1)],
        ("--control-vector-scaled", f"{vector}:-2,{vector}:0.5"): [(vector, -2), (vector, 0.5)],
    }
    for flags, adapters in cases.items():
        output = gpullm(path, "-p", PROMPT, "-n", 12, "--temp", 0, *flags)[1]
        assert output == expected(path, adapters=adapters, temperature=0) != usual(path, temperature=0)


def test_the_report_counts_the_accepted_draft_tokens(gpullm, path):
    flags = path, "-p", "ab" * 5, "--regex", "(ab){10}", "-md", "lookup", "--draft-max", 4
    _, output, errors = gpullm(*flags)
    assert output == "ab" * 10 + "\n"
    assert re.search(r"20 generated \(.*/s, [1-9]\d* of \d+ draft tokens accepted\)\nseconds: load .* total", errors)
    assert "generated" not in gpullm(*flags, "--no-perf")[2]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--context-shift", {"context_shift": True}),
        ("--keep 5", {"context_shift": True, "n_keep": 5}),
        ("--keep -1", {"context_shift": True, "n_keep": -1}),
        ("-gan 2 -gaw 8", {"self_extend": 2, "self_extend_width": 8}),
    ],
)
def test_going_beyond_the_context(gpullm, path, flags, options):
    output = gpullm(path, "-p", PROMPT, "-c", 32, "-n", 40, "--temp", 0, *flags.split())[1]
    plain = {"context": 32, "max_tokens": 40, "temperature": 0}
    assert output == expected(path, **plain, **options) != expected(path, **plain)


@pytest.mark.parametrize("flags", [(), ("-gan", 4, "-gaw", 96)])
def test_a_long_prompt_shows_progress(gpullm, path, monkeypatch, flags):
    monkeypatch.setattr("gpullm.cli.progress._QUIET_SECONDS", 0)
    _, output, errors = gpullm(path, "-p", prompt := PROMPT * 90, "-c", 1300, "-n", 12, "--temp", 0, *flags)
    options = {"self_extend": 4, "self_extend_width": 96} if flags else {}
    assert output == expected(path, prompt, 1300, temperature=0, **options)
    assert "Reading the prompt ..." in errors
    assert "1174 prompt tokens" in errors


def test_an_encoder_decoder_runs_but_takes_no_turns(gpullm, refusal):
    with LLM(tiny.path("t5"), device="cpu") as llm:
        text = llm.generate("ab", SamplingParams(max_tokens=5, seed=1)).text
    assert gpullm(tiny.path("t5"), "-p", "ab", "-n", 5, "-s", 1)[1] == text + "\n"
    assert "reads its input once" in refusal("run", tiny.path("t5"), "-i", "-dev", "cpu")


def test_a_prompt_cache_saves_what_prompts_share(gpullm, path, tmp_path):
    (cache := tmp_path / "cache").touch()

    def run(prompt, *flags):
        _, output, errors = gpullm(path, "-p", prompt, "-n", 12, "--temp", 0, "--prompt-cache", cache, *flags)
        assert output == expected(path, prompt, temperature=0)
        return int(cached[1]) if (cached := re.search(r"(\d+) cached", errors)) else 0

    assert [run(PROMPT), run(PROMPT), run("naïve")] == [0, 17, 10]
    assert saved_text(path, cache) == f"<s>▁{PROMPT}"
    assert [run("naïve!", "--prompt-cache-ro"), run(PROMPT), run("naïve!"), run(PROMPT)] == [10, 17, 10, 10]


@pytest.mark.parametrize("name", ["mamba", "gemma2"])
def test_a_prompt_cache_goes_back_through_a_state_or_a_window(gpullm, tmp_path, name):
    for prompt in ("abcdefghijkl", "abcdefghijkl", "abcXYZ"):
        flags = tiny.path(name), "-p", prompt, "-n", 12, "--temp", 0, "--prompt-cache", tmp_path / "cache"
        _, output, errors = gpullm(*flags, "--prompt-cache-all")
        assert output == expected(tiny.path(name), prompt, temperature=0)
    assert " cached" in errors


def test_a_whole_cache_is_gone_on_from_without_a_prompt(gpullm, path, tmp_path):
    flags = path, "-n", 6, "--temp", 0, "--prompt-cache", tmp_path / "cache", "--prompt-cache-all"
    assert gpullm(*flags, "-p", PROMPT)[1][:-1] + gpullm(*flags)[1] == usual(path, temperature=0)


def test_a_reverse_prompt_is_shown_and_a_stop_string_is_not(gpullm, path):
    flags = path, "-p", "a", "--regex", "Yes! Me: No"
    assert [gpullm(*flags, flag, "Me:")[1] for flag in ("-r", "--stop")] == ["Yes! Me:\n", "Yes! \n"]


@pytest.fixture
def transcript(gpullm, path, tmp_path):
    """Return the output of an interactive run, and the text that the model had by its end."""

    def run(*flags, stdin):
        cache = tmp_path / "transcript"
        status, output, errors = gpullm(path, "--prompt-cache", cache, "--prompt-cache-all", *flags, stdin=stdin)
        assert status == 0, errors
        return output, saved_text(path, cache).replace("▁", " ")

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_user_and_the_model_take_turns(transcript, encoding):
    flags = "-i", "-p", "A:", "--regex", "hi,U:no", "-r", "U:", "--in-prefix", "[", "--in-suffix", "A:"
    output, text = transcript(*flags, stdin="1\\\r\n2\r\n\r\né/\r\n".encode(encoding))
    assert output == "hi,U:" * 4
    assert text == "<s> A:hi,U:[1\n2\nA:hi,U:hi,U:[éA:hi,U:"


def test_only_the_prefix_and_the_suffix_hold_control_tokens(transcript, tmp_path):
    flags = "-if", "-p", "a", "-n", 0, "--in-prefix-bos", "--in-suffix", "</s>", "-mli"
    assert transcript(*flags, stdin=b"</s>\nb\\\n")[1] == "<s> a<s> </s>\nb\n</s>"
    assert saved_tokens(tmp_path / "transcript").count(2) == 1


def test_the_end_of_a_text_brings_the_reverse_prompt(transcript):
    assert transcript("-i", "-p", "a", "-l", "2+99", "-r", "U:", stdin=b"") == ("U:", "<s> a</s> U:")


def test_turns_go_on_past_the_context_only_if_it_shifts(gpullm, path):
    flags = path, "-if", "-p", "a", "-c", 32, "--regex", "0123456789"
    status, output, errors = gpullm(*flags, stdin=b"b\n" * 9)
    assert (status, output, "context of 32 tokens is full" in errors) == (0, "0123456789" * 2 + "0", True)
    assert gpullm(*flags, "--keep", -1, stdin=b"b\n" * 9)[1] == "0123456789" * 9


def test_what_was_shown_before_ctrl_c_stays_in_the_text(transcript, monkeypatch):
    stream = TokenSequence.stream

    def interrupted(*arguments):
        chunks = stream(*arguments)
        yield from (next(chunks) for _ in range(3))
        chunks.throw(KeyboardInterrupt)

    monkeypatch.setattr(TokenSequence, "stream", interrupted)
    monkeypatch.setattr("gpullm.cli.terminal.is_piped", lambda: False)
    assert transcript("-i", "-p", "a", "--regex", "0123456789", stdin=b"b\n") == ("012012", "<s> a012b\n012")


def test_special_shows_control_tokens_and_still_cuts_at_a_stop(gpullm, path):
    forced = "--regex", "abcd", "-l", "2+100"
    assert gpullm(path, "-p", "a", "-l", "2+100")[1] == "\n"
    assert gpullm(path, "-p", "a", "-l", "2+100", "--special")[1] == "</s>\n"
    assert gpullm(path, "-p", "a", "-l", "1+100", "-n", 2, "-sp")[1] == "<s><s>\n"
    assert gpullm(path, "-p", "a", *forced, "--stop", "cd", "-sp")[1] == "ab\n"
    assert gpullm(path, "-p", "a", *forced, "-r", "bc", "-sp")[1] == gpullm(path, "-p", "a", *forced, "-r", "bc")[1]
    assert gpullm(path, "-p", PROMPT, "-n", 12, "--temp", 0, "-sp")[1] == usual(path, temperature=0)


def test_an_instruct_model_that_says_nothing_to_a_bare_prompt_points_to_chat(gpullm, path):
    def hints(prompt, *flags):
        return "`gpullm chat MODEL" in gpullm(path, "-p", prompt, *flags)[2]

    silent, instruct = ("-l", "2+100"), ("--override-kv", "tokenizer.chat_template=str:{{ messages[0].content }}")
    assert hints("a", *silent, *instruct)
    assert not hints("a", *silent)
    assert not hints("<s>a", *silent, *instruct)
    assert not hints("a", "-n", 0, *instruct)
    assert not hints("a", "--regex", "b", *instruct)


YARN = {"scaling.type": "yarn", "scaling.factor": 4.0}


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("--rope-freq-base 3", {"freq_base": 3.0}),
        ("--rope-freq-scale 0.25", {"scaling.factor": 4.0}),
        ("--rope-freq-base 3 --override-kv llama.rope.freq_base=float:5", {"freq_base": 5.0}),
        ("--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 16", YARN | {"scaling.original_context_length": 16}),
        ("--rope-scaling yarn --rope-scale 4 --yarn-ext-factor 0", {"scaling.factor": 4.0}),
        ("--rope-scaling yarn --rope-scale 4 --yarn-beta-fast 2", YARN | {"scaling.yarn_beta_fast": 2.0}),
        ("--rope-scaling yarn --rope-scale 4 --yarn-beta-slow 0.1", YARN | {"scaling.yarn_beta_slow": 0.1}),
        ("--yarn-attn-factor 2", {"scaling.attn_factor": 2.0}),
        ("--rope-freq-base 0 --rope-freq-scale 0 --yarn-orig-ctx 0 --yarn-ext-factor -1 --yarn-beta-fast -1", {}),
    ],
)
def test_each_rope_flag_reaches_the_model(gpullm, path, monkeypatch, flags, keys):
    def scores(llm):
        return llm.score(PROMPT).tolist()

    def load(*name, **options):
        seen.append(scores(llm := LLM(*name, **options)))
        return llm

    seen = []
    monkeypatch.setattr(sys.modules["gpullm.cli.options"], "LLM", load)
    assert "warning" not in gpullm(path, "-p", "a", "-n", 1, *flags.split())[2]
    with LLM(path, device="cpu", metadata_overrides={f"llama.rope.{key}": x for key, x in keys.items()}) as llm:
        assert seen == [scores(llm)]
    with LLM(path, device="cpu") as llm:
        assert (seen == [scores(llm)]) == (not keys)
