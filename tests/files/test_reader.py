"""Tests of the GGUF reader on valid, sharded and damaged files."""

import os
import struct

import gguf
import numpy as np
import pytest

from bench.synthetic import finish
from gpullm import ModelError
from gpullm.files import GgufFile, Metadata, header

TENSORS = {f"tensor.{index}": np.arange(96, dtype=np.float32).reshape(3, 32) + index for index in range(4)}


def write(path, prepare=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    prepare(writer)
    for name, values in TENSORS.items():
        writer.add_tensor(name, values)
    finish(writer)
    return path


def assert_whole(file):
    assert {name: file.data(name).view(np.float32).tolist() for name in file.tensors} == {
        name: values.tolist() for name, values in TENSORS.items()
    }


def patch(path, marker, offset, code, value):
    """Overwrite a number that lies `offset` bytes after the end of `marker`."""
    data = bytearray(path.read_bytes())
    struct.pack_into(code, data, data.index(marker) + len(marker) + offset, value)
    path.write_bytes(data)
    return path


def test_every_value_type_is_read_as_the_gguf_package_wrote_it(tmp_path):
    values = {
        **{f"{sign}int{bits}": -bits if not sign else 2**bits - 1 for sign in ("", "u") for bits in (8, 16, 32, 64)},
        **{"float32": 0.5, "float64": 0.1, "bool": True, "string": "東京\0"},
    }

    def prepare(writer):
        for kind, value in values.items():
            getattr(writer, f"add_{kind}")(kind, value)
        writer.add_array("numbers", [1, -2])
        writer.add_array("nested", [["a", ""], ["b"]])

    file = GgufFile(write(tmp_path / "model.gguf", prepare))
    assert {kind: file.metadata[kind] for kind in values} == values
    assert file.metadata["numbers"].tolist() == [1, -2]
    assert file.metadata["nested"] == (("a", ""), ("b",))
    assert file.metadata.integer("uint8") == 255
    assert_whole(file)


@pytest.mark.parametrize("alignment", [24, 64])
def test_version_2_and_other_alignments_load(tmp_path, alignment):
    def prepare(writer):
        writer.data_alignment = alignment
        writer.add_uint32("general.alignment", alignment)

    path = write(tmp_path / "model.gguf", prepare)
    assert_whole(GgufFile(patch(path, b"GGUF", 0, "<I", 2)))


def test_released_pages_come_back(tmp_path):
    file = GgufFile(write(tmp_path / "model.gguf"))
    for name in TENSORS:
        with file.reading(name, 1, 9) as data:
            assert np.array_equal(data, file.data(name).reshape(-1)[1:9])
    assert_whole(file)


def test_shards_are_found_from_any_one_and_a_missing_one_is_named(tmp_path):
    write(tmp_path / "model.gguf", split_max_tensors=2, small_first_shard=True)
    shards = sorted(tmp_path.iterdir())
    assert len(shards) == 3
    for shard in shards:
        assert_whole(file := GgufFile(shard))
        assert file.metadata["general.architecture"] == "llama"
    shards[2].rename(tmp_path / "renamed.gguf")
    with pytest.raises(ModelError, match=r"model-00003-of-00003\.gguf: shard 3 of 3 is missing"):
        GgufFile(shards[1])
    with pytest.raises(ModelError, match="one of 3 shards, which must be named like"):
        GgufFile(tmp_path / "renamed.gguf")
    shards[2].write_bytes(shards[1].read_bytes())
    with pytest.raises(ModelError, match="do not say that it is shard 3 of 3"):
        GgufFile(shards[0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>", "HTML page"),
        (b"tjgg\3\0\0\0", "old GGML format"),
        (b'\x10\0\0\0\0\0\0\0{"__metadata__"', "safetensors"),
        (b"PK\3\4", "zip archive"),
        (b"GGUF\1\0\0\0", "GGUF version 1"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"\x7fELF", "not a GGUF file: it starts with"),
    ],
)
def test_a_foreign_file_is_named_for_what_it_is(tmp_path, content, message):
    (path := tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(ModelError, match=f"model.gguf: .*{message}"):
        GgufFile(path)


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(path := tmp_path / "model.gguf")
    with pytest.raises(ModelError, match="not a regular file"):
        GgufFile(path)


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    data = write(path := tmp_path / "model.gguf", lambda writer: writer.add_array("words", ["a", "bc"])).read_bytes()
    for size in [*range(4, 400), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(ModelError, match="truncated"):
            GgufFile(path)


@pytest.mark.parametrize(
    ("marker", "offset", "code", "value", "message"),
    [
        (b"GGUF", 4, "<Q", 2**60, "counts .* tensors"),
        (b"GGUF", 12, "<Q", 2**60, "counts .* metadata keys"),
        (b"words", 0, "<I", 13, "'words' has the unknown value type 13"),
        (b"words", 4, "<Q", 13, "'words' has the unknown value type 13"),  # of an array that is now empty
        (b"words", -13, "<Q", 0, "the key '' of 0 bytes"),
        (b"flag", 4, "<B", 2, "'flag' has a boolean that is neither 0 nor 1"),
        (b"general.alignment", 4, "<I", 4, "alignment must be a multiple of 8, but is 4"),
        (b"tensor.1", -16, "<Q", 65, "the name 'tensor.1.* of 65 bytes, and GGUF allows 1 to 64"),
        (b"words", 8, "<Q", 2**61, "'words' counts .* strings"),
        (b"words", 16, "<Q", 2**64 - 1, "ends inside the metadata key 'words'"),
        (b"tensor.1", 0, "<I", 5, "'tensor.1' has 5 axes"),
        (b"tensor.1", 4, "<Q", 0, "'tensor.1' has the shape .* empty"),
        (b"tensor.1", 12, "<Q", 2**62, "truncated.* 'tensor.1'"),
        (b"tensor.1", 20, "<I", 12, "'tensor.1' .* not a multiple of the Q4_K block size"),
        (b"tensor.1", 20, "<I", 31, "'tensor.1' has the retired type Q4_0_4_4"),
        (b"tensor.1", 20, "<I", 38, "'tensor.1' has the retired type IQ4_NL_8_8"),
        (b"tensor.1", 20, "<I", 142, r"'tensor.1' has the type PQ2_0 \(142\), which is from Prism ML's fork"),
        (b"tensor.1", 20, "<I", 143, r"'tensor.1' has the type PTQ1_0 \(143\)"),
        (b"tensor.1", 20, "<I", 999, "'tensor.1' has the unknown type 999"),
        (b"tensor.1", 24, "<Q", 385, "'tensor.1' is at offset 385"),
        (b"tensor.1", 24, "<Q", 32, "'tensor.0' and 'tensor.1' overlap"),
        (b"tensor.1", -1, "<c", b"0", "'tensor.0' appears twice"),
    ],
)
def test_a_wrong_number_is_refused_by_name(tmp_path, marker, offset, code, value, message):
    def prepare(writer):
        writer.add_array("words", ["a", "bc"])
        writer.add_bool("flag", True)
        writer.add_custom_alignment(32)

    with pytest.raises(ModelError, match=message):
        GgufFile(patch(write(tmp_path / "model.gguf", prepare), marker, offset, code, value))


@pytest.mark.parametrize("key", ["split.no", "split.count", "split.tensors.count"])
def test_a_shard_s_key_of_another_type_is_refused_with_the_file_s_name(tmp_path, key):
    def prepare(writer):
        for name, count in counts.items():
            writer.add_array(name, [count, count]) if name == key else writer.add_uint16(name, count)

    counts = {"split.no": 0, "split.count": 2 if key == "split.no" else 1, "split.tensors.count": len(TENSORS)}
    with pytest.raises(ModelError, match=rf"00002\.gguf: the metadata key {key} must be a whole number"):
        GgufFile(write(tmp_path / "model-00001-of-00002.gguf", prepare))


def test_the_limit_on_strings_is_for_all_arrays_together(tmp_path, monkeypatch):
    monkeypatch.setattr(header, "MAX_STRINGS", 3)
    path = write(tmp_path / "model.gguf", lambda writer: writer.add_array("words", [["a", "b"], ["c", "d"]]))
    with pytest.raises(ModelError, match="'words' brings the count of strings to 4, and the limit is 3"):
        GgufFile(path)


@pytest.mark.parametrize("value", [5e-324, 1e39, float("nan")])
def test_a_number_beyond_float32_is_refused(value):
    with pytest.raises(ModelError, match=r"epsilon must be .* in float32"):
        Metadata({"epsilon": value}).positive("epsilon")
