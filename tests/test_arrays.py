"""Any DLPack array goes in wherever a NumPy array does."""

import numpy as np
import pytest
import torch

from gpullm import LLM, SamplingParams, ops
from gpullm.config import EngineConfig
from tests.engine.small import IDS, greedy
from tests.models import tiny


class Remote:
    """An array on a GPU, which has nothing but DLPack, and gives its values only to whoever asks for the host."""

    def __init__(self, values):
        self._values = values

    def __dlpack__(self, *, dl_device=None, **options):
        assert dl_device == (1, 0)
        return self._values.__dlpack__(**options)

    def __dlpack_device__(self):
        return 2, 0


def strided(values):
    return torch.tensor(values.repeat(2, -1))[..., ::2]


FLOAT_KINDS = {
    "bfloat16": lambda values: strided(values).bfloat16().repeat_interleave(2, -1)[..., ::2],
    "float8": lambda values: torch.tensor(values).to(torch.float8_e4m3fn),
    "requires_grad": lambda values: torch.tensor(values, requires_grad=True) * 1,
    "strided": strided,
    "remote": Remote,
    "list": lambda values: list(torch.tensor(values, requires_grad=True).bfloat16()),
}
INTEGER_KINDS = {"strided": strided, "remote": Remote, "list": lambda values: list(torch.tensor(values))}


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny.path("llama"), device="reference") as llm:
        yield llm


@pytest.mark.parametrize("kind", FLOAT_KINDS.values(), ids=FLOAT_KINDS)
def test_floats(llm, kind):
    vectors = np.random.default_rng(0).integers(-8, 8, (3, tiny.HIDDEN_SIZE)).astype(np.float32) / 8
    with llm.sequence() as one, llm.sequence() as other:
        assert np.array_equal(one.append_embeddings(kind(vectors)), other.append_embeddings(vectors))
    assert np.array_equal(ops.compute(ops.cpy(ops.constant(kind(vectors)), "F32"), device="reference"), vectors)
    forced = kind(np.eye(tiny.VOCABULARY, dtype=np.float32)[7])
    assert llm.generate([5], greedy(2, logits_processor=lambda ids, logits: forced)).tokens == [7, 7]


@pytest.mark.parametrize("kind", INTEGER_KINDS.values(), ids=INTEGER_KINDS)
def test_token_ids_and_layers(llm, kind):
    ids, layers = np.reshape(IDS[:8], (2, 4)), np.array([1, 0])
    assert llm.tokenize(kind(ids[0])) == IDS[:4]
    assert np.array_equal(llm.embed(kind(ids)), llm.embed(ids))
    assert np.array_equal(llm.hidden_states(kind(ids), layers=kind(layers)), llm.hidden_states(ids, layers=layers))
    with llm.sequence() as sequence:
        sequence.append(kind(ids[1]))
        assert sequence.tokens == IDS[4:8]


def test_a_tensor_without_axes_is_a_number():
    params = SamplingParams(top_k=torch.tensor(3), temperature=torch.tensor(0.5).bfloat16())
    assert repr(params) == repr(SamplingParams(top_k=3, temperature=0.5))
    assert SamplingParams(logit_bias={torch.tensor(5): -torch.tensor(torch.inf)}).logit_bias == {5: -np.inf}
    assert EngineConfig(tensor_split=torch.tensor([3, 1])).tensor_split == (3, 1)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (torch.tensor([[5, 6]]), r"one axis, not the shape \[1, 2\]"),
        (torch.tensor([5.0]), "position 0 holds a float"),
        (torch.tensor([True]), "position 0 holds a bool"),
        (torch.tensor(5), "must be a list of ids, not int"),
    ],
)
def test_a_tensor_that_is_no_list_of_ids_is_named(llm, ids, message):
    with pytest.raises(TypeError, match=message):
        llm.generate(ids)
