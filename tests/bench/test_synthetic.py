import dataclasses

import gguf
import numpy as np
import pytest

from bench.shapes import SHAPES
from bench.synthetic import dequantize, write_for_timing
from gpullm import LLM

SHAPE = dataclasses.replace(SHAPES["tiny"], width=256, feed_forward=512)


@pytest.mark.parametrize(
    ("name", "pure", "expected"),
    [
        ("Q4_K_M", False, ["Q4_K", "Q4_K", "Q6_K", "Q6_K"]),
        ("Q4_0", False, ["Q4_0", "Q4_0", "Q4_0", "Q6_K"]),
        ("Q4_0", True, ["Q4_0"] * 4),
        ("IQ2_XS", False, ["IQ2_XS"] * 4),
        ("BF16", False, ["BF16"] * 4),
    ],
)
def test_a_model_for_timing_has_the_types_asked_for_and_runs(tmp_path, name, pure, expected):
    path = write_for_timing(tmp_path / "model.gguf", SHAPE, name, pure=pure)
    tensors = {tensor.name.removesuffix(".weight"): tensor for tensor in gguf.GGUFReader(path).tensors}
    chosen = [tensors[name] for name in ("blk.0.attn_q", "blk.0.ffn_down", "blk.1.ffn_down", "output")]
    assert [tensor.tensor_type.name for tensor in chosen] == expected
    assert dequantize(chosen[1].data, expected[1]).std() == pytest.approx(512**-0.5, rel=0.1)
    with LLM(path, device="reference") as llm:
        assert 0.5 < np.std(llm.sequence().append([1, 2, 3])) < 2


@pytest.mark.parametrize(("name", "message"), [("Q9", "no type Q9"), ("IQ2_XS", "rows of 128 values")])
def test_a_type_that_cannot_be_written_is_refused(tmp_path, name, message):
    with pytest.raises(ValueError, match=message):
        write_for_timing(tmp_path / "model.gguf", SHAPES["tiny"], name)
    assert not list(tmp_path.iterdir())
