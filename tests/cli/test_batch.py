import csv
import itertools
import json
import random
import signal
import subprocess
import sys
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from gpullm import LLM, Chat, DeviceError, SamplingParams
from gpullm.cli import batch_input
from gpullm.cli.batch import DataParallelOptions
from gpullm.cli.batch_input import BatchInput
from gpullm.cli.batch_output import BatchOutput
from tests.cli.conftest import SHAPE
from tests.engine.small import lora_tensors, write_lora
from tests.models.tiny import write_model
from tests.ranks.test_commands import TORCHRUN

FLAGS = "-dev", "cpu", "-t", "1", "-n", "6"
TEMPLATE = "{% for x in messages %}{{ x.role[0] }}:{{ x.content }};{% endfor %}"
# With repeated prompts, which must not get the same text, and with rows that fail.
ROWS = [{"id": f"r{at}", "prompt": "x " * 99 if at % 7 == 3 else f"row {at % 5}"} for at in range(20)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return sorted(map(json.loads, path.read_text("utf-8").splitlines()), key=lambda row: row["index"])


def be_rank(monkeypatch, rank, ranks):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    for name, value in (place | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}).items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def arguments(small_model, tmp_path, out):
    return "batch", small_model, *FLAGS, "-f", write_rows(tmp_path / "in.jsonl", ROWS), "-o", out


@pytest.fixture
def batch(command_line, arguments, out):
    """Return a function that runs the job with further flags, and returns its results."""

    def run(*flags):
        status, output, run.errors = command_line(*arguments, *flags)
        assert (status, output) == (0, ""), run.errors
        return read_rows(out)

    return run


@pytest.fixture(scope="module")
def llm(small_model):
    with LLM(small_model, device="cpu", threads=1, chat_template=TEMPLATE) as llm:
        yield llm


def test_each_row_gets_the_library_s_result_for_its_own_seed(batch, llm):
    results = batch("-s", 3)
    assert [(row["index"], row["id"]) for row in results] == [(at, row["id"]) for at, row in enumerate(ROWS)]
    for at, (row, result) in enumerate(zip(ROWS, results, strict=True)):
        if at % 7 == 3:
            assert ("text" in result, "no room in the context of 64" in result["error"]) == (False, True)
            continue
        expected = llm.generate(row["prompt"], SamplingParams(max_tokens=6, seed=3 * 2**32 + at))
        assert (result["text"], result["finish_reason"]) == (expected.text, expected.finish_reason)
        assert result["completion_tokens"] == expected.usage.completion_tokens
    assert results[0]["text"] != results[5]["text"]
    assert "row 3, on line 4 of" in batch.errors
    assert "3 of the results have an error" in batch.errors


def test_rows_have_their_own_messages_and_settings(batch, llm, tmp_path):
    own = [{"role": "system", "content": "B"}, {"role": "user", "content": "hi"}]
    rows = [
        {"prompt": "hi", "topic": "unused"},
        {"messages": own, "max_tokens": 2.0, "temperature": "0", "logprobs": 1},
        {"prompt": "hi", "system": "B", "seed": 7, "regex": "[0-9]{3}", "top_k": None},
    ]
    path = write_rows(tmp_path / "chats.jsonl", rows)
    results = batch("-f", path, "--chat-template", TEMPLATE, "-sys", "A", "--grammar", "root ::= [a-z]+")
    params = SamplingParams(max_tokens=6, seed=0, grammar="root ::= [a-z]+")
    expected = llm.generate_batch(
        [Chat([{"role": "system", "content": "A"}, own[1]]), Chat(own), Chat(own)],
        [
            params,
            replace(params, max_tokens=2, temperature=0, logprobs=1),
            replace(params, seed=7, grammar=None, regex="[0-9]{3}"),
        ],
    )
    assert [row["text"] for row in results] == [one.text for one in expected]
    assert results[1]["logprobs"] == [one.to_dict() for one in expected[1].logprobs]
    assert "not used: 'topic'" in batch.errors


def test_tool_calls_have_the_same_ids_in_every_run(batch, tmp_path, out):
    tool = {"name": "f", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
    path = write_rows(
        tmp_path / "tools.jsonl", [{"prompt": "a", "tools": [tool], "tool_choice": {"function": tool}}] * 2
    )
    flags = "-f", path, "--chat-template", TEMPLATE, "-c", 1024, "-n", 80
    first = batch(*flags)
    out.unlink()
    assert batch(*flags) == first
    assert [row["tool_calls"][0]["function"]["name"] for row in first] == ["f", "f"]
    assert first[0]["tool_calls"][0]["id"] != first[1]["tool_calls"][0]["id"]


def test_an_image_s_path_is_relative_to_the_input(tmp_path):
    Image.new("RGB", (3, 2)).save(tmp_path / "a.png")
    defaults = batch_input.RowDefaults(
        params=SamplingParams(), is_chat=False, system=None, reasoning=None, template_variables=None, folder=tmp_path
    )
    chat, _ = defaults.request(0, [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}], {})
    assert chat.images[0].size == (3, 2)


def test_a_bad_row_costs_only_itself(batch, tmp_path):
    lines = {
        '{"prompt": "a", "id": "\\ud800\\u2028"}': None,
        '{"prompt": "a': "not valid JSON",
        "[1]": "not a JSON object",
        "[" * 100_000: "nested too deeply",
        '{"question": "a"}': "no prompt or messages, only 'question'",
        '{"prompt": ""}': "no prompt or messages",
        '{"prompt": 7}': "must be a text",
        '{"prompt": "\\ud800"}': "Unicode",
        '{"prompt": "a", "messages": []}': "both prompt and messages",
        '{"messages": [{"role": "user", "content": "a"}]}': "no chat template",
        '{"messages": [{"role": "user", "content": [{"type": "image", "image": "no.png"}]}]}': "no.png",
        '{"prompt": "a", "temperature": "0,7"}': "temperature must be a number",
        '{"prompt": "b", "max_tokens": NaN}': None,
    }
    (path := tmp_path / "bad.jsonl").write_text("\n \n".join(lines))
    results = batch("-f", path)
    for result, error in zip(results, lines.values(), strict=True):
        assert error in result["error"] if error else "text" in result
    assert results[0]["id"] == "\ud800\u2028"
    assert batch("-f", path) == results


def test_a_job_in_which_every_row_fails_has_failed(command_line, arguments, tmp_path):
    status, _, errors = command_line(*arguments, "-f", write_rows(tmp_path / "long.jsonl", ROWS[3::7]))
    assert (status, "every row has failed" in errors) == (1, True)


def test_a_job_resumes_from_any_byte_with_any_number_of_ranks(batch, out, monkeypatch):
    expected, whole, chance = batch(), out.read_bytes(), random.Random(0)
    cuts = 0, 4, whole.index(b"\n"), whole.index(b"\n") + 1, chance.randrange(len(whole)), len(whole) - 1
    for cut, ranks in zip(cuts, itertools.cycle((1, 3, 2)), strict=False):
        out.write_bytes(whole[:cut] + b"\0" * 70_000 * (cut == cuts[-2]))
        for rank in chance.sample(range(ranks), ranks):
            be_rank(monkeypatch, rank, ranks)
            before = out.read_bytes().count(b"\n")
            batch("-np", 1 + rank)
            assert all(json.loads(line)["index"] % ranks == rank for line in out.read_bytes().splitlines()[before:])
        assert read_rows(out) == expected
        assert out.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, cut) + 1])


def test_removed_results_are_made_again_and_the_rest_may_be_rewritten(batch, out, tmp_path):
    expected = batch()
    write_rows(out, [dict(reversed(row.items())) for row in expected if row["index"] % 4])
    (same := tmp_path / "same.jsonl").write_text("\r\n".join(json.dumps(row | {"note": 1}) for row in ROWS), "utf-16")
    assert batch("-f", same) == expected


@pytest.mark.parametrize("error", [KeyboardInterrupt(), DeviceError("the card fell off")])
def test_an_interruption_keeps_what_has_finished(batch, command_line, arguments, out, monkeypatch, error):
    expected, as_completed = batch(), LLM.generate_as_completed

    def broken(*given):
        yield from itertools.islice(as_completed(*given), 8)
        if isinstance(error, KeyboardInterrupt):
            raise error
        yield 19, error

    out.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(LLM, "generate_as_completed", broken)
        status, _, errors = command_line(*arguments)
    assert (status, len(read_rows(out))) == (1 if isinstance(error, DeviceError) else 130, 8)
    assert f"8 of 20 rows are in {out}. The same command resumes" in errors
    assert batch() == expected


def test_the_output_of_another_job_is_left_alone(batch, command_line, arguments, out, tmp_path, small_model):
    def refused(*flags, model=small_model):
        before = out.read_bytes()
        status, _, errors = command_line("batch", model, *arguments[2:], *flags)
        assert (status > 0, out.read_bytes()) == (True, before), errors
        return errors

    batch("-s", 1)
    others = out.read_bytes()
    out.unlink()
    batch()
    out.write_bytes(own := out.read_bytes()[:-30])
    assert "the input's rows" in refused("-f", write_rows(tmp_path / "other.jsonl", ROWS[::-1]))
    assert "temperature (it was unset, and is 0.0)" in refused("--temp", 0)
    assert "max_tokens (it was 6, and is unset)" in refused("-n", -1)
    assert "context length (it was 64, and is 32)" in refused("-c", 32)
    assert "the model's weights" in refused(
        model=write_model(tmp_path / "other.gguf", replace(SHAPE, layers=1), "Q8_0")
    )
    assert "the model's metadata" in refused("--override-kv", "llama.rope.freq_base=float:77")
    assert "the model's adapters" in refused("--lora", write_lora(tmp_path / "lora.gguf", lora_tensors(SHAPE)))
    assert "same file" in refused("-f", out)
    first = own[: own.index(b"\n") + 1]
    for content, message in (
        (others, "did not write"),
        (b"my notes", "the last line of"),
        (first + b'{"index": 20, "text": ""}\n', "line 2 of"),
        (first * 2, "repeats row"),
    ):
        out.write_bytes(content)
        assert message in refused()
    (job := Path(f"{out}.job")).write_bytes(job.read_bytes().replace(b'"version": 1', b'"version": 2'))
    assert "version 2" in refused()
    job.write_text("{")
    assert "damaged" in refused()
    job.unlink()
    assert "there is no out.jsonl.job" in refused()
    assert not job.exists()
    out.write_text("")
    job.write_text("#SBATCH")
    assert ("in the way" in refused(), job.read_text()) == (True, "#SBATCH")


def test_a_job_file_of_version_1_resumes(out):
    out.write_text('{"index": 1, "text": "123456789"}\n')
    Path(f"{out}.job").write_bytes(b'{"version": 1, "facts": {"a": {"b": 1}}}\n\0\0\0\0\x26\x39\xf4\xcb')
    (results := BatchOutput(out, 3, 0, 1)).start({"a": {"b": 1, "newer": None}})
    assert list(map(results.lacks, range(3))) == [True, False, True]
    results.close()


def test_only_the_other_ranks_may_write_beside_a_rank(out):
    code = (
        "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'a'), fcntl.LOCK_EX, 1, 2**60 + 3 * 2**13); input('.')"
    )
    with subprocess.Popen([sys.executable, "-c", code, out], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.read(1)  # it is now rank 0 of 3
        for rank, ranks in ((0, 3), (0, 1), (1, 2), (3, 4)):
            with pytest.raises(ValueError, match="another gpullm batch is writing"):
                BatchOutput(out, 9, rank, ranks)
        (job := Path(f"{out}.job")).write_text('{"version": 1, "facts": {"a": {"b": 1}}}\n')
        with pytest.raises(ValueError, match="another job"):
            (second := BatchOutput(out, 9, 1, 3)).start({"a": {"b": 2}})
        second.start({"a": {"b": 1}})
        out.write_text('{"index": 0, "te')  # as rank 0 is killed
        second.write(1, {"text": "a"})
        second.close()
        first.communicate(b"\n")
    assert (read_rows(out), job.exists()) == ([{"index": 1, "text": "a"}], True)


def test_each_rank_takes_its_own_device(monkeypatch):
    be_rank(monkeypatch, 1, 2)
    monkeypatch.setenv("GPULLM_SIMULATE_CUDA", "2")
    devices = [DataParallelOptions(device=name).keywords()["device"] for name in ("auto", "cuda", "cuda:1,cpu")]
    assert devices == ["cuda:1", "cuda:1", "cpu"]
    assert DataParallelOptions(split_mode="row").launch() is None


def test_an_input_that_changes_stops_the_job(command_line, arguments, tmp_path, out, monkeypatch):
    monkeypatch.setattr(BatchOutput, "check", lambda *_: write_rows(tmp_path / "in.jsonl", ROWS[1:]))
    status, _, errors = command_line(*arguments)
    assert (status, "has changed" in errors, out.read_text()) == (1, True, "")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grammar", "root ::= ("], "grammar"),
        (["--chat"], "no chat template"),
        (["-o", "out.csv"], "plain JSONL"),
        (["-o", "/dev/null"], "not a regular file"),
        (["-f", "/dev/null"], "cannot be a pipe"),
        (["--prompt-field", "question"], "each row has no question, only 'id', 'prompt'"),
    ],
)
def test_a_mistake_in_the_flags_writes_nothing(refusal, arguments, out, flags, message):
    assert message in refusal(*arguments, *flags)
    assert not (out.exists() and out.read_text())


PROMPTS = ["Hello, world; hi", 'Café "au" lait\n  second line ', "x" * 200_000]
CSV = f'id,prompt\n1,"Hello, world; hi"\n2,"Café ""au"" lait\n  second line "\n3,{PROMPTS[2]}\n'
JSONL = "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in PROMPTS)


def separated(separator):
    return (
        CSV.replace("id,", f"id{separator}")
        .replace("1,", f"1{separator}")
        .replace("2,", f"2{separator}")
        .replace("3,", f"3{separator}")
    )


SAVED = {
    "clean.csv": CSV.encode(),
    "excel.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": CSV.replace("\n", "\r").replace("é", "e\u0301").encode(),
    "unicode.txt": separated("\t").encode("utf-16"),
    "german.csv": ("sep=;\n" + separated(";") + ";\n;\n").encode(),
    "typed.csv": ("\n" + separated(", ").replace("prompt", "Prompt ").replace("\n3", "\n  \n3")).encode().rstrip(),
    "column.csv": separated("")
    .replace("id", "")
    .replace('1"Hello, world; hi"', PROMPTS[0])
    .replace("\n2", "\n")
    .replace("\n3", "\n")
    .encode(),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") + b"\r\n\r\n" for line in JSONL.splitlines()),
    "no_suffix": JSONL.encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_is_read_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert [(row.number, row.fields["prompt"]) for row in BatchInput(tmp_path / name, None)] == list(enumerate(PROMPTS))


@pytest.mark.parametrize("prompt", ["a\xa0b", " cafe\u0301 "])
def test_jsonl_s_text_is_exact_and_hidden_characters_are_named(tmp_path, caplog, prompt):
    source = BatchInput(write_rows(tmp_path / "in.jsonl", [{"prompt": "é"}, {"prompt": prompt}]), None)
    source.survey()
    assert "line 2 is the first with no-break spaces or separate accents" in caplog.text
    assert [row.fields["prompt"] for row in source] == ["é", prompt]


def test_what_the_csv_module_writes_is_read_back(tmp_path):
    chance = random.Random(0)
    for separator, columns in itertools.product(",;\t|", (["Q"], ["a,b", "Q", "stop"])):
        rows = [["".join(chance.choices("ab,;\t|\"\n '", k=5)).join("<>") for _ in columns] for _ in range(30)]
        with (path := tmp_path / "in.csv").open("w", newline="") as file:
            csv.writer(file, delimiter=separator).writerows([columns, *rows])
        assert [list(row.fields.values()) for row in BatchInput(path, "Q")] == rows


def test_cells_get_their_settings_types(tmp_path):
    text = 'messages,max_tokens,stop,ignore_eos,regex,top_p\n"[{""role"": ""user""}]",3.0,12,TRUE,1,\n'
    (path := tmp_path / "in.csv").write_text(text)
    (row,) = source = BatchInput(path, None)
    assert source.split(row) == ([{"role": "user"}], {"max_tokens": 3, "stop": "12", "ignore_eos": True, "regex": "1"})
    path.write_text('prompt\n"a\nb"\n""\n\nc\n')
    assert [(row.line, row.fields) for row in BatchInput(path, None)] == [
        (2, {"prompt": "a\nb"}),
        (4, {}),
        (6, {"prompt": "c"}),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"", "is empty"),
        ("a.csv", b"prompt\n", "has no rows"),
        ("a.csv", b"Report,\nid,prompt\n1,a\n", "line 1 must name the columns"),
        ("a.csv", b"prompt,topic\na,b\nHello, world,\n", "line 3 is not valid CSV: it has 3 fields"),
        ("a.csv", b"prompt,topic\ntwo\nlines,b\n", "line 2 is not valid CSV: it has 1 fields"),
        ("a.csv", b'prompt\na\n"never closed\nb\n', "line 3 is not valid CSV"),
        ("a.csv", b"prompt,Prompt\na,b\n", "two columns named prompt"),
        ("a.csv", "prompt\ncafé au lait\n".encode("cp1252"), "save it as UTF-8"),
        ("a.json", b'[{"prompt": "a"}]', "one whole object on each line"),
        ("a.jsonl", b'{\n  "prompt": "a"\n}\n', "line 1 is not valid JSON"),
        ("a.jsonl", b'{"prompt": "a", "messages": []}', "choose one with --prompt-field"),
        ("a.jsonl", b'{"prompt": "%s"}' % (b"a" * 100), "longer than the limit of 100"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(batch_input, "MAX_ROW_CHARACTERS", 100)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        BatchInput(tmp_path / name, None).survey()


def test_reading_and_resuming_keep_no_row(tmp_path, out):
    source = BatchInput(write_rows(tmp_path / "in.jsonl", [{"prompt": "a" * 2000}] * 1000), None)
    (results := BatchOutput(out, 1000, 0, 1)).start({})
    tracemalloc.start()
    for row in source:
        results.write(row.number, {"text": row.fields["prompt"]})
    results.close()
    (results := BatchOutput(out, source.survey().rows, 0, 1)).start({})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    results.close()
    assert (results.missing, peak < 200_000) == (0, True)


@pytest.mark.slow
def test_a_killed_job_resumes_under_torchrun(batch, arguments, tmp_path, out):
    write_rows(tmp_path / "in.jsonl", ROWS * 15)
    expected, command = batch(), ["-m", "gpullm", *map(str, arguments), "-np", "2"]
    out.unlink()
    with subprocess.Popen([sys.executable, *command]) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size > 1000):
            time.sleep(0.002)
        process.kill()
    assert (process.returncode, out.read_bytes().count(b"\n") < len(expected)) == (-signal.SIGKILL, True)
    finished = subprocess.run([*TORCHRUN, *command], capture_output=True, text=True, timeout=200, check=True)
    assert read_rows(out) == expected
    assert "Rank 1: 150 of 150 rows" in finished.stderr
    assert "runs the whole model" not in finished.stderr
