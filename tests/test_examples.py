"""The Python examples in the README and in docs/ run, and those of docs/examples.md show what it says."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from gpullm import SamplingParams

pytestmark = pytest.mark.hub

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
(CLIENTS, PASSKEY), (RANKS,) = EXAMPLES.pop("examples.md"), EXAMPLES.pop("parallelism.md")

(IMAGE,) = (example for example in EXAMPLES["README.md"] if "photo.jpg" in example)
EXAMPLES["README.md"].remove(IMAGE)
RAY = EXAMPLES["batch.md"].pop()


@pytest.mark.parametrize(
    "example", [pytest.param(one, id=page) for page, examples in EXAMPLES.items() for one in examples]
)
def test_an_example_runs_or_is_from_the_source(example, capsys):
    if "import" in example:
        exec(example, {})
        assert capsys.readouterr().out.strip()
    else:
        assert any(example in path.read_text("utf-8") for path in ROOT.glob("gpullm/**/*.py"))


@pytest.mark.slow
def test_the_image_example_reads_its_photograph(capsys, tmp_path, monkeypatch):
    ImageDraw.Draw(photograph := Image.new("RGB", (1200, 290), "white")).circle((600, 145), 120, "red")
    photograph.save(tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    exec(IMAGE.replace("}])).text", "}]), greedy).text"), {"greedy": SamplingParams(temperature=0)})
    assert "red" in capsys.readouterr().out.lower()


def test_the_ray_stage_maps_a_batch_of_arrays():
    exec(RAY.removeprefix("import ray").partition("rows = ")[0], names := {})
    stage = names["Generate"]("HuggingFaceTB/SmolLM2-135M-Instruct", 1)
    batch = stage({"id": np.arange(2), "prompt": np.array(["One, two,", "long " * 9000], object)})
    stage.llm.close()
    assert [list(map(bool, batch[name])) for name in ("text", "error")] == [[True, False], [False, True]]


@pytest.mark.slow
def test_two_ranks_give_the_text_of_one_process(capsys, tmp_path):
    (tmp_path / "example.py").write_text(RANKS)
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    exec(RANKS.replace(', split_mode="layer"', ""), {})
    command = *torchrun, "--nproc-per-node=2", tmp_path / "example.py"
    assert subprocess.check_output(command, text=True, timeout=300) == capsys.readouterr().out


def test_parallel_clients_compute_their_system_prompt_once(capsys):
    exec(CLIENTS, {})
    cached, lengths, answers = zip(*re.findall(r"(\d+) of (\d+) cached: (.*)", capsys.readouterr().out), strict=True)
    for answer, capital in zip(answers, ("Paris", "Tokyo", "Rome", "Cairo"), strict=True):
        assert capital in answer
    from_the_country_on = 8
    assert sorted(map(int, cached)) == [0, *[int(lengths[0]) - from_the_country_on] * 3]


@pytest.mark.slow
def test_the_passkey_is_found_beyond_the_trained_context(capsys):
    exec(PASSKEY, names := {})
    length, key = re.fullmatch(r"After (\d+) tokens: (.*)\n", capsys.readouterr().out).groups()
    assert key == "60512"
    since_the_key = names["llm"].tokenizer.encode(names["prompt"].rpartition(key)[2])
    assert int(length) > len(since_the_key) > names["llm"].metadata["llama.context_length"]
