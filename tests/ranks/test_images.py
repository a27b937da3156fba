"""Rank 0 encodes the images, and their embeddings reach the other ranks as a step's inputs."""

import pytest

from tests.comparing import relative_error
from tests.conversion.conftest import ours, saved
from tests.engine.small import assert_nothing_is_held, greedy, watched
from tests.vision.test_engine import A, B, ask

__all__ = ["ours", "saved"]


@pytest.mark.parametrize(
    ("name", "mmproj", "mode"),  # M-RoPE with deepstack, and non-causal spans
    [
        ("qwen3vl", None, "layer"),
        ("gemma3", True, "row"),
        pytest.param("qwen3vl", True, "row", marks=pytest.mark.slow),
        pytest.param("gemma3", None, "layer", marks=pytest.mark.slow),
    ],
)
def test_images_give_the_logits_of_one_process(split, alone, ours, name, mmproj, mode):
    ours(f"{name}+vision", mmproj=True)
    path, prompts = ours(f"{name}+vision"), [ask(A, "and", B), "Count", ask(B, "Hm?")]
    llm = split(path, mode, 2, mmproj=mmproj, context_length=256, batch_tokens=16)
    results = (watched(one, prompts, greedy(3))[1] for one in (llm, alone(path, context_length=256)))
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < 1e-4
    assert_nothing_is_held(llm)
