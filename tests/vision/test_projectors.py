"""Each projector's tiny checkpoint, through either converter, computes what it does in transformers."""

import numpy as np
import pytest
import torch
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from gpullm import LLM, Chat, ModelError, UnsupportedError
from gpullm.conversion.convert import convert_mmproj
from gpullm.conversion.recoding import Options
from gpullm.files import ModelFile, ProjectorFile
from gpullm.files.checkpoint import Checkpoint
from gpullm.models import load_model
from gpullm.progress import no_progress
from gpullm.vision import EMBEDDING_MARK, load_projector
from tests.comparing import compute, relative_error
from tests.vision.checkpoints import CASES, picture

ONE_OF_EACH = ["idefics3", "qwen3vl", "gemma3", "gemma4-small", "gemma4-unified", "mistral3"]
REPLY = np.random.default_rng(0).integers(20, 300, 12).tolist()
MESSAGES = [
    {"role": "user", "content": [{"type": "image", "image": picture(90, 50)}, {"type": "text", "text": "A name?"}]},
    {"role": "assistant", "content": "Objects"},
    {"role": "user", "content": [{"type": "text", "text": "Or"}, {"type": "image", "image": picture(7, 19)}]},
]


def expected_logits(model, inputs, reply=REPLY):
    """Return transformers' logits at the prompt's last token, and at each of a reply."""
    inputs = inputs | {"input_ids": torch.cat([inputs["input_ids"], torch.tensor([reply])], dim=1)}
    for key, value in (("attention_mask", 1), ("token_type_ids", 0), ("mm_token_type_ids", 0)):
        if key in inputs:
            inputs[key] = torch.nn.functional.pad(inputs[key], (0, len(reply)), value=value)
    with torch.no_grad():
        if model.config.model_type == "gemma4_unified":
            # Its `forward` alone would lift the causal mask in every layer. These masks do so only in the sliding ones,
            # as its documentation, Gemma 4's own class and llama.cpp have it.
            embeddings, types = model.get_input_embeddings()(inputs["input_ids"]), inputs["mm_token_type_ids"]
            inputs["attention_mask"] = model.create_masks_for_generate(
                model.config, embeddings, None, None, None, types
            )
        return model(**inputs).logits[0, -len(reply) - 1 :].numpy()


def logits(llm, tokens, reply=REPLY):
    """Return the same from gpullm, with a chunk of the reply and then two decode steps."""
    with llm.sequence() as sequence:
        parts = [sequence.append(tokens)]
        return np.concatenate(parts + [sequence.append(part, all_logits=True) for part in np.split(reply, [-2, -1])])


def loaded(converted, name, **options):
    files = {"model": converted(f"{name}+vision"), "mmproj": converted(f"{name}+vision", mmproj=True)}
    return LLM(**{"threads": 1, "kv_cache_type": "f32", "context_length": 512, "device": "cpu"} | files | options)


@pytest.fixture
def projector_of(ours):
    """Return a function that opens a case's projector, with other values for keys under `clip.vision.`."""

    def opened(name, max_tokens=None, *, path=None, without=(), **keys):
        file = ProjectorFile(path or ours(f"{name}+vision", mmproj=True))
        file.metadata = file.metadata.overridden({f"clip.vision.{key}": value for key, value in keys.items()})
        file.tensors = {tensor: entry for tensor, entry in file.tensors.items() if not tensor.startswith(without)}
        return load_projector(file, load_model(ModelFile(ours(f"{name}+vision"))), max_tokens)

    return opened


def embeddings(projector, image):
    """Return the embeddings of an image of one tile, from the reference."""
    (tile,) = projector.tiles(image)
    batch, outputs = projector.graph(projector.layout(*image.size).tiles[0].size)
    return compute(outputs[0], inputs=batch.inputs(*projector.patches(tile)))


def sizes(count, largest):
    """Return widths and heights from one pixel up, spread evenly over their logarithms."""
    random = np.exp(np.random.default_rng(0).uniform(0, np.log(largest), (count, 2))).astype(int).tolist()
    return [(1, 1), (1, largest), (largest, 1), (largest, largest), *random]


@pytest.mark.parametrize("converter", ["ours", "theirs"])
@pytest.mark.parametrize("name", CASES)
def test_a_chat_gives_transformers_tokens_and_logits(request, saved, name, converter):
    (folder, model), changes, limit = saved(f"{name}+vision"), {}, None
    if converter == "theirs":  # which drops the processor's limits, so that the published ones apply
        limit = {"qwen3vl_merger": 90, "gemma4v": 70, "gemma4uv": 70}.get(CASES[name].projector)
        changes = {"size": {"shortest_edge": 64 * 8**2, "longest_edge": 90 * 8**2}} if "qwen" in name else {}
    inputs = CASES[name].inputs(folder, MESSAGES, **changes)
    step = 70 if name in ("gemma4-large", "gemma4-unified") else 16  # so that steps end inside causal images
    with loaded(request.getfixturevalue(converter), name, image_max_tokens=limit, batch_tokens=step) as llm:
        tokens = llm.tokenize(Chat(MESSAGES))
        ids = [model.config.image_token_id if token < 0 else token for token in tokens]
        assert ids == inputs["input_ids"][0].tolist()
        assert relative_error(logits(llm, tokens), expected_logits(model, inputs)) < 1e-4


@pytest.mark.cuda
@pytest.mark.parametrize("name", [pytest.param("idefics3", marks=pytest.mark.slow), *ONE_OF_EACH[1:]])
def test_cuda_gives_transformers_logits(saved, ours, monkeypatch, name):
    (folder, model), changes = saved(f"{name}+vision"), {}
    if "gemma4" in name:  # a smaller budget than its processor accepts, since the simulator is slow
        monkeypatch.setattr(f"{get_aspect_ratio_preserving_size.__module__}._SUPPORTED_SOFT_TOKENS", (6, 70))
        changes = {"max_soft_tokens": 6}
    messages = [{"role": "user", "content": [{"type": "image", "image": picture(24, 9)}]}]
    expected = expected_logits(model, CASES[name].inputs(folder, messages, **changes), REPLY[:1])
    options = {"device": "cuda", "context_length": 64, "image_max_tokens": changes.get("max_soft_tokens")}
    with loaded(ours, name, **options) as llm, llm.sequence() as sequence:
        found = [sequence.append(tokens) for tokens in (llm.tokenize(Chat(messages)), REPLY[:1])]
        assert relative_error(np.concatenate(found), expected) < 3e-3


@pytest.mark.parametrize("name", ["qwen35", "qwen3vl", "gemma3", "gemma4-large"])
def test_plain_positions_or_a_causal_mask_would_fail(saved, name):
    folder, model = saved(f"{name}+vision")
    inputs = CASES[name].inputs(folder, MESSAGES)
    wrong = {key: value for key, value in inputs.items() if not key.endswith("token_type_ids")}  # which mark the images
    if "qwen" in name:
        wrong["position_ids"] = torch.arange(inputs["input_ids"].shape[1] + len(REPLY)).expand(3, 1, -1)
    assert relative_error(expected_logits(model, wrong), expected_logits(model, inputs)) > 0.03


@pytest.mark.parametrize(
    ("name", "changes", "keys"),
    [
        *((name, {}, {}) for name in ONE_OF_EACH if name != "mistral3"),
        ("mistral3", {"patch_size": 8}, {}),  # as PixtralProcessor sets it, for the merger
        ("idefics3", {"size": {"longest_edge": 61}}, {"preproc_image_size": 61}),
        ("idefics3", {"do_image_splitting": False}, {"image_splitting": False}),
        ("gemma3", {"resample": 1}, {"image_resize_algo": "lanczos"}),
    ],
)
def test_the_patches_are_those_of_the_processor(projector_of, name, changes, keys):
    projector, processor = projector_of(name, **keys), CASES[name].image_processor(**changes)
    side = projector.patch_size
    for width, height in sizes(40, 200):
        if (name == "mistral3" and max(width, height) > 40 * min(width, height)) or (
            name == "qwen3vl" and max(width, height) > 24 * min(width, height)
        ):
            continue  # The processor fails, or exceeds its own limit.
        image = picture(width, height)
        patches, grids = zip(*map(projector.patches, projector.tiles(image)), strict=True)
        assert [(rows // projector.merge, columns // projector.merge) for rows, columns in grids] == (
            projector.layout(width, height).tiles
        )
        found, (rows, columns) = np.concatenate(patches), grids[0]
        given = processor([image], return_tensors="np")
        expected = given["pixel_values"]
        if name == "qwen3vl":  # token by token, in two frames
            assert given["image_grid_thw"].tolist() == [[1, rows, columns]]
            expected = expected.reshape(rows // 2, columns // 2, 2, 2, 3, 2, -1)[..., 0, :].swapaxes(1, 2)
        elif "gemma4" in name:  # padded, with each pixel's colours together
            assert given["image_position_ids"].max(axis=(0, 1)).tolist() == [columns - 1, rows - 1]
            expected = expected[0, : rows * columns].reshape(rows * columns, -1, 3).swapaxes(1, 2)
        else:
            assert expected.shape[-2:] == (rows * side, columns * side)
            expected = expected.reshape(-1, 3, rows, side, columns, side).transpose(0, 2, 4, 1, 3, 5)
        np.testing.assert_allclose(found, expected.reshape(found.shape), atol=1e-6)


def _qwen_size(width, height, tokens):
    return max(width, height) <= 200 * min(width, height) and smart_resize(height, width, 32, 65536, tokens * 32**2)


def _gemma4_size(width, height, tokens):
    return get_aspect_ratio_preserving_size(height, width, 16, 9 * tokens, 3)


def _mistral3_size(width, height, tokens):
    size = get_resize_output_image_size(np.broadcast_to(0, (3, height, width)), 1540, 28, "channels_first")
    return all(size) and size


@pytest.mark.parametrize(
    ("name", "limit", "most", "reference"),
    [
        ("qwen3vl", None, 2048, _qwen_size),
        ("qwen3vl", 99999, 16384, _qwen_size),
        ("gemma4-small", None, 280, _gemma4_size),
        ("gemma4-unified", 560, 560, _gemma4_size),
        ("gemma4-small", 99999, 1120, _gemma4_size),
        ("mistral3", None, 55**2, _mistral3_size),
    ],
)
def test_a_file_without_the_processors_keys_has_the_published_sizes(projector_of, name, limit, most, reference):
    dropped = dict.fromkeys(("image_min_pixels", "image_max_pixels", "max_soft_tokens", "preproc_image_size"))
    projector = projector_of(name, limit, patch_size=14 if name == "mistral3" else 16, image_size=1540, **dropped)
    assert projector.tile_tokens[-1] == most
    for width, height in [*sizes(1000, 9000), (1920, 1080), (4032, 3024), (80, 112), (1540, 1541)]:
        (grid,) = projector.layout(width, height).tiles
        if expected := reference(width, height, most):
            assert tuple(count * projector.token_pixels for count in grid) == expected


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_no_image_exceeds_the_limit(projector_of, name):
    fewest = projector_of(name).tile_tokens[0]
    for limit in (fewest, fewest + 1, 13, 50):
        projector = projector_of(name, limit)
        for size in sizes(200, 100_000):
            text, tiles = projector.layout(*size)
            assert text.count(EMBEDDING_MARK) == sum(grid.size for grid in tiles) <= limit
            assert all(grid.size in projector.tile_tokens for grid in tiles)


def test_a_limit_below_a_fixed_size_is_refused(projector_of):
    with pytest.raises(ValueError, match="image_max_tokens is 8, and this model needs 9"):
        projector_of("gemma3", 8)


@pytest.mark.parametrize(
    ("name", "vision", "settings"),
    [
        ("mistral3", {"hidden_act": "gelu"}, {"projector_hidden_act": "silu", "multimodal_projector_bias": True}),
        ("mistral3", {"rope_parameters": {"rope_type": "axial", "rope_theta": 30.0}}, {"spatial_merge_size": 1}),
        ("gemma4-large", {"rope_parameters": {"rope_type": "axial", "rope_theta": 30.0}, "rms_norm_eps": 0.1}, {}),
    ],
)
def test_the_encoder_follows_its_checkpoints_settings(projector_of, tmp_path, name, vision, settings):
    case, image = CASES[name], picture(40, 24)
    model = case._replace(vision=case.vision | vision, settings=case.settings | settings).save(tmp_path / "model")
    convert_mmproj(Checkpoint(tmp_path / "model"), path := tmp_path / "mmproj.gguf", "F32", Options(1), no_progress)
    inputs = case.image_processor()([image], return_tensors="pt")
    inputs.pop("num_soft_tokens_per_image", None)
    with torch.no_grad():
        (expected,) = model.model.get_image_features(**inputs).pooler_output
    assert relative_error(embeddings(projector_of(name, path=path), image), expected.numpy()) < 1e-5


def test_the_first_pixtral_has_no_merger(saved, projector_of):
    model, image = saved("mistral3+vision")[1].model, picture(30, 17)
    projector = projector_of("mistral3", spatial_merge_size=None, without=("mm.patch_merger", "mm.input_norm"))
    mlp, pixels = model.multi_modal_projector, CASES["mistral3"].image_processor()(image, return_tensors="pt")
    with torch.no_grad():
        expected = mlp.linear_2(mlp.act(mlp.linear_1(model.vision_tower(**pixels).last_hidden_state[0])))
    assert relative_error(embeddings(projector, image), expected.numpy()) < 1e-5


@pytest.mark.parametrize(
    ("name", "other", "overrides", "message"),
    [
        ("gemma3", "gemma4-large", {}, "is for gemma4, not for gemma3"),
        ("qwen35", "qwen3vl", {}, "has 2 deepstack layers, and the text model 0"),
        ("qwen35", "qwen35", {"qwen35.rope.dimension_sections": None}, "needs M-RoPE"),
        ("idefics3", "mistral3", {}, r"needs the special token \[IMG_BREAK\]"),
    ],
)
def test_another_models_projector_is_refused(ours, name, other, overrides, message):
    with pytest.raises(ModelError, match=f"mmproj-F32.gguf: this projector {message}"):
        loaded(ours, name, mmproj=ours(f"{other}+vision", mmproj=True), metadata_overrides=overrides)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma3", {"projection_dim": 128}, "hidden size of 128, not 96"),
        ("gemma3", {"image_size": 28}, "not a whole number of tokens"),
        ("gemma3", {"projector_type": "mlp"}, "unknown projector type 'mlp'"),
        ("gemma4-unified", {"max_tokens": 560}, "has 280 positions, and an image may need 560"),
        ("qwen35", {"attention.head_count": 32}, "multiple of 4, not 2"),
        ("mistral3", {"activation": "relu"}, "clip.vision.activation is 'relu'"),
        ("mistral3", {"without": ("mm.patch_merger",)}, "mm.patch_merger.weight is missing"),
        ("mistral3", {"block_count": 2}, "v.blk.2.* is not a part"),
    ],
)
def test_a_file_that_contradicts_itself_or_the_model_is_refused(projector_of, name, changes, message):
    with pytest.raises((ModelError, UnsupportedError), match=message):
        projector_of(name, **changes).graph(9)
