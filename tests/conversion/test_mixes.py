import numpy as np
import pytest

from gpullm.conversion.mixes import MIXES, choose_types
from tests.conversion.llama_cpp_mixes import ARCHITECTURES, MODELS, STORED, model_named


@pytest.mark.parametrize("model", [*MODELS, *ARCHITECTURES])
def test_each_tensor_gets_the_type_that_llama_cpp_gives_it(model):
    metadata, shapes = model_named(model)
    for mix, expected in zip(sorted(MIXES), np.load(STORED)[model].astype(str), strict=True):
        chosen = {name: choice.dtype for name, choice in choose_types(mix, shapes, metadata).items()}
        assert dict.fromkeys(shapes, "F32") | chosen == dict(zip(shapes, expected.tolist(), strict=True)), mix
