"""Ranks that run their share of a model from the mapped file."""

import pytest

from tests.comparing import relative_error
from tests.models import tiny


@pytest.mark.parametrize("split_mode", ["layer", "row"])
def test_whole_matrices_stay_in_the_file_and_slices_are_repacked(split, alone, split_mode):
    llm = split(path := tiny.path("mixtral"), split_mode, 2, repack=False)
    assert relative_error(llm.sequence().append([5]), alone(path).sequence().append([5])) < 1e-5
    assert [share.mapped_bytes > share.weight_bytes for share in llm.placement] == [split_mode == "layer"] * 2
