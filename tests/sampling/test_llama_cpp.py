import numpy as np
import pytest

from tests.sampling.llama_cpp_cases import cases, stored
from tests.sampling.vocabulary import start

BANNED = -1e29  # the two cap DRY's penalty at different sizes, both beyond this


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", cases(), ids=range(len(cases())))
def test_the_chain_leaves_what_llama_cpp_leaves(case):
    prompt, steps = case.inputs()
    sampler = start(prompt, size=case.size, **case.options)
    for step, ((logits, _), (tokens, expected, accepted)) in enumerate(zip(steps, stored()[case.name], strict=True)):
        left = sampler.candidates(logits)
        left, where = left.keep(left.logits > -np.inf), f"step {step} of {case.name}"
        assert left.tokens.tolist() == tokens.tolist(), where
        assert np.allclose(np.maximum(left.logits, BANNED), np.maximum(expected, BANNED), rtol=1e-5, atol=1e-6), where
        sampler.accept(accepted)
