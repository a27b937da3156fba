"""Tests of the quantization mixes against llama.cpp's choices."""

import json

import numpy as np
import pytest

from gpullm.conversion.mixes import choose_types
from gpullm.files import Metadata
from tests.conversion.llama_cpp_mixes import ARCHITECTURES, CASES, MODELS, STORED


@pytest.mark.parametrize("model", [*MODELS, *ARCHITECTURES])
def test_each_tensor_gets_the_type_that_llama_cpp_gives_it(model):
    keys, shapes, types = json.loads(np.load(STORED)[model].item())
    metadata = Metadata({key: np.array(value) if isinstance(value, list) else value for key, value in keys.items()})
    for (mix, is_calibrated), expected in zip(CASES, types, strict=True):
        choices = choose_types(mix, shapes, metadata, is_calibrated=is_calibrated)
        chosen = {name: choice.dtype for name, choice in choices.items()}
        assert dict.fromkeys(shapes, "F32") | chosen == dict(zip(shapes, expected, strict=True)), mix
