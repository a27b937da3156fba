"""Importance matrices. The `gguf` package writes and reads the other side."""

import struct
from contextlib import suppress

import gguf
import numpy as np
import pytest

from bench.synthetic import finish
from gpullm import Error, ModelError
from gpullm.files import imatrix

SQUARES, COUNTS = np.arange(12, dtype=np.float32).reshape(3, 4), np.array([[5], [0], [7]], np.float32)
OLDER = struct.pack("<ii8sii", 1, 8, b"a.weight", 3, 12) + SQUARES.tobytes()
ENDING = struct.pack("<ii8s", 3, 8, b"wiki.txt")


def write_gguf(path, **tensors):
    file = gguf.GGUFWriter(path, "")
    file.add_array("imatrix.datasets", ["wiki.txt"])
    file.add_uint32("imatrix.chunk_count", 3)
    for suffix, values in tensors.items():
        file.add_tensor(f"a.weight.{suffix}", values)
    finish(file)
    return path


def test_a_gguf_file_is_read_and_written_back(tmp_path):
    found = imatrix.read(write_gguf(tmp_path / "in", in_sum=-SQUARES, in_sum2=SQUARES, counts=COUNTS))
    imatrix.write(tmp_path / "out", found, 512)
    file = gguf.GGUFReader(tmp_path / "out")
    assert {x.name: x.data.tolist() for x in file.tensors} == {
        "a.weight.in_sum2": SQUARES.tolist(),
        "a.weight.counts": COUNTS.tolist(),
    }
    keys = "general.type", "imatrix.datasets", "imatrix.chunk_count", "imatrix.chunk_size"
    assert [file.fields[key].contents() for key in keys] == ["imatrix", ["wiki.txt"], 3, 512]


@pytest.mark.parametrize(("ending", "source"), [(b"", ("", 0)), (ENDING, ("wiki.txt", 3))])
def test_the_older_format_is_read(tmp_path, ending, source):
    (tmp_path / "in").write_bytes(OLDER + ending)
    found = imatrix.read(tmp_path / "in")
    assert (found.tensors["a.weight"].squares.tolist(), found[1:]) == ([list(range(12))], source)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"other": SQUARES}, "not an importance matrix"),
        ({"in_sum2": SQUARES}, "needs both sums and counts"),
        ({"in_sum2": SQUARES, "counts": np.ones(5, np.float32)}, "do not divide among its 5 counts"),
        ({"in_sum2": SQUARES * np.nan, "counts": COUNTS}, "NaN"),
        ({"in_sum2": -SQUARES, "counts": COUNTS}, "negative"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, tensors, message):
    with pytest.raises(ModelError, match=message):
        imatrix.read(write_gguf(tmp_path / "in", **tensors))


def test_a_damaged_file_gives_sums_that_can_be_used_or_an_error(tmp_path):
    random, path = np.random.default_rng(0), write_gguf(tmp_path / "in", in_sum2=SQUARES, counts=COUNTS)
    for whole in [path.read_bytes(), OLDER + ENDING] * 100:
        data = np.frombuffer(whole, np.uint8).copy()
        data[random.integers(len(data), size=2)] = random.integers(256, size=2)
        path.write_bytes(data[: random.integers(2 * len(data))])
        with suppress(Error):
            assert all((sums.squares >= 0).all() for sums in imatrix.read(path).tensors.values())
