"""Checkpoints whose weights come Hadamard-rotated, with a manifest that says so."""

import re
import shutil

import pytest
import safetensors.numpy

from gpullm import LLM, ModelError, UnsupportedError
from gpullm.conversion.convert import convert
from gpullm.conversion.recoding import Options
from gpullm.files.checkpoint import Checkpoint
from gpullm.progress import no_progress
from tests.checkpoints import logits_of
from tests.comparing import relative_error
from tests.conversion.configs import edit_json
from tests.conversion.test_families import TOKENS
from tests.models.test_rotation import BLOCK_SIZE, rotate, signs_of

_ROTATED = re.compile(r"^(?!.*(visual|mtp)).*(embed_tokens|lm_head|_proj|_proj_qkv|_proj_z)\.weight")


def rotated_copy(source, folder, **changes):
    shutil.copytree(source, folder)
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    names = [name for name in filter(_ROTATED.search, weights) if weights[name].shape[-1] % BLOCK_SIZE == 0]
    safetensors.numpy.save_file(weights | {name: rotate(weights[name]) for name in names}, folder / "model.safetensors")
    manifest = {
        **{"kind": "hadamard-weight-fold", "schema_version": 2, "status": "requires-matching-runtime"},
        "transform": {"name": "normalized-signed-sylvester-walsh-hadamard", "block_size": 32, "sign_mode": "explicit"},
        "signs": {width: signs_of(width).tolist() for width in {weights[name].shape[-1] for name in names}},
        "tensors": [
            {"name": name, "axis": -1, "role": "inverse-after-lookup" if "embed" in name else "fold-before-matmul"}
            for name in names
        ],
    }
    edit_json(folder / "hadamard_packing.json", **manifest | changes)
    return folder


def converted(folder):
    convert(Checkpoint(folder), path := folder.with_name("model.gguf"), "F32", Options(threads=1), no_progress)
    return path


@pytest.mark.parametrize("name", ["qwen35", "qwen3moe"])
def test_a_rotated_checkpoint_gives_the_plain_one_s_logits(saved, tmp_path, name):
    folder, model = saved(name)
    with LLM(converted(rotated_copy(folder, tmp_path / "model")), device="reference", kv_cache_type="f32") as llm:
        assert llm.metadata.get("prism.hadamard.gdn_v_grouped", False) == (name == "qwen35")
        assert relative_error(llm.sequence().append(TOKENS[:9], all_logits=True), logits_of(model, TOKENS[:9])) < 1e-4


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"schema_version": 4}, UnsupportedError, "whose schema_version is 4"),
        ({"tensors": [{"name": "lm_head.weight", "axis": 0}]}, UnsupportedError, "the axis or the role"),
        ({"tensors": [{"name": "head.weight", "axis": -1}]}, ModelError, "lists head.weight, which is no tensor"),
        (
            {"tensors": [{"name": "model.layers.0.mlp.experts.1.up_proj.weight", "axis": -1}]},
            UnsupportedError,
            "must both be Hadamard-rotated, or neither",
        ),
    ],
)
def test_a_manifest_that_gguf_cannot_follow_is_refused(saved, tmp_path, changes, error, message):
    with pytest.raises(error, match=message):
        converted(rotated_copy(saved("qwen3moe")[0], tmp_path / "model", **changes))
