"""The vision tower inside a model of Ollama's, translated to the mmproj file that llama.cpp's converter writes."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpullm import quant
from gpullm.errors import ModelError
from gpullm.files.metadata import Metadata
from gpullm.files.reader import GgufFile

_VISION_TENSOR = re.compile(r"(v|mm|model\.vision_tower)\.(?!a\.)")  # mm.a belongs to the audio tower
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class TowerTensor(NamedTuple):
    """A tensor as an mmproj file has it. It is either stored under another name, or computed from what is stored."""

    dtype: str
    shape: tuple[int, ...]
    source: str | Callable[[], np.ndarray]  # the stored name, or a function that returns the bytes


def has_tower(file: GgufFile) -> bool:
    """Return whether a model holds a vision tower that `Tower` can translate."""
    architecture = file.metadata.get("general.architecture")
    return isinstance(architecture, str) and architecture in _LAYOUTS and any(x.startswith("v.") for x in file.tensors)


class Tower:
    """The keys and tensors of the mmproj file that a model's vision tower amounts to. This reads no weights."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.architecture = file, file.metadata.text("general.architecture")
        translate, renames = _LAYOUTS[self.architecture]
        stem = f"{self.architecture}.vision."
        self.keys: dict[str, Any] = {
            "general.architecture": "clip",
            "general.type": "mmproj",
            "clip.has_vision_encoder": True,
            "clip.vision.projection_dim": self.integer("embedding_length"),
            **{
                f"clip.vision.{x.removeprefix(stem)}": value for x, value in file.metadata.items() if x.startswith(stem)
            },
        }
        if base := file.metadata.real(f"{stem}rope.freq_base", 0):
            self.keys["clip.rope.freq_base"] = base
        self.tensors: dict[str, TowerTensor] = {}
        for stored, entry in file.tensors.items():
            if _VISION_TENSOR.match(name := stored):
                for theirs, usual in renames.items():
                    name = name.replace(theirs, usual)
                self.tensors[name] = TowerTensor(entry.dtype, entry.shape, stored)
        self.blocks = self.integer("vision.block_count", maximum=4096)
        translate(self)

    def integer(self, key: str, default: int | None = None, maximum: int = 2**31 - 1) -> int:
        """Read one of the architecture's keys."""
        return self.file.metadata.integer(f"{self.architecture}.{key}", default, maximum=maximum)

    def assume(self, defaults: Mapping[str, Any]) -> None:
        """Fill in the keys under `clip.vision` that are missing, or that Ollama wrote as zero or empty."""
        for key, value in defaults.items():
            stored = self.keys.get(key := f"clip.vision.{key}")
            if not (stored.size if isinstance(stored, np.ndarray) else stored):
                self.keys[key] = np.array(value, np.float32) if isinstance(value, tuple) else value

    def get(self, name: str, axes: int) -> TowerTensor:
        """Return a tensor by its translated name."""
        if not (tensor := self.tensors.get(name)) or len(tensor.shape) != axes:
            raise ModelError(f"the vision tensor {name} is missing, or does not have {axes} axes")
        return tensor

    def data(self, tensor: TowerTensor) -> np.ndarray:
        """Return a tensor's bytes, as uint8 `[..., bytes per row]`."""
        data = self.file.data(tensor.source) if isinstance(tensor.source, str) else tensor.source()
        return np.ascontiguousarray(data).view(np.uint8).reshape(*tensor.shape[:-1], -1)


def _gemma3(tower: Tower) -> None:
    tower.keys |= {"clip.projector_type": "gemma3", "clip.use_gelu": True}
    patches = tower.integer("vision.image_size") // tower.integer("vision.patch_size")
    pooling = patches // math.isqrt(tower.integer("mm.tokens_per_image", 256))
    tower.assume({"projector.scale_factor": pooling, "attention.layer_norm_epsilon": 1e-6})
    tower.assume({"image_mean": (0.5,) * 3, "image_std": (0.5,) * 3})


def _gemma4(tower: Tower) -> None:
    tower.keys |= {"clip.vision.projector_type": "gemma4v", "clip.use_gelu": True}
    tower.assume({"image_size": 224, "patch_size": 16, "attention.layer_norm_epsilon": 1e-6})
    tower.assume({"image_mean": (0.0,) * 3, "image_std": (1.0,) * 3})


def _pixtral(tower: Tower) -> None:
    tower.keys |= {"clip.projector_type": "pixtral", "clip.use_silu": True}
    tower.assume({"spatial_merge_size": tower.integer("spatial_merge_size", 2), "attention.layer_norm_epsilon": 1e-5})
    tower.assume({"image_size": 1540, "image_mean": _CLIP_MEAN, "image_std": _CLIP_STD})
    stored = tower.file.metadata
    activation = stored.text("mistral3.mm.projector_hidden_act", "gelu")
    epsilon = stored.positive("mistral3.attention.layer_norm_rms_epsilon")
    tower.assume({"projector.activation": activation, "projector.layer_norm_epsilon": epsilon})
    heads = tower.integer("vision.attention.head_count")
    for name in (f"v.blk.{block}.attn_{part}.weight" for block in range(tower.blocks) for part in "qk"):
        tower.tensors[name] = _with_adjacent_pairs(tower, name, heads)


def _with_adjacent_pairs(tower: Tower, name: str, heads: int) -> TowerTensor:
    """Interleave the two halves of each head's rows, so that RoPE rotates adjacent values."""
    if (rows := (stored := tower.get(name, 2)).shape[0]) % (2 * heads):
        raise ModelError(f"the vision tensor {name} has {rows} rows, which are not {heads} heads of an even size")
    order = np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).ravel()
    return stored._replace(source=lambda: tower.data(stored)[order])


def _qwen3vl(tower: Tower) -> None:
    tower.keys |= {"clip.projector_type": "qwen3vl_merger", "clip.use_gelu": True}
    for theirs, usual in (("shortest_edge", "image_min_pixels"), ("longest_edge", "image_max_pixels")):
        if isinstance(pixels := tower.keys.pop(f"clip.vision.{theirs}", 0), int) and pixels:
            tower.keys[f"clip.vision.{usual}"] = pixels
    side = math.isqrt(tower.get("v.position_embd.weight", 2).shape[0]) * tower.integer("vision.patch_size")
    tower.assume({"image_size": side, "feed_forward_length": tower.get("v.blk.0.ffn_up.weight", 2).shape[0]})
    tower.assume({"spatial_merge_size": 2, "attention.layer_norm_epsilon": 1e-6})
    tower.assume({"image_mean": (0.5,) * 3, "image_std": (0.5,) * 3})
    _number_mergers_by_block(tower)
    _split_frames(tower)
    for block in range(tower.blocks):
        for kind, axes in (("weight", 2), ("bias", 1)):
            _fuse(tower, f"v.blk.{block}.attn_{{}}.{kind}", axes)


def _number_mergers_by_block(tower: Tower) -> None:
    """Name each deepstack merger after the block that it reads. Ollama counts them from zero."""
    key = "clip.vision.deepstack_visual_indexes"
    blocks = sorted(Metadata({key: tower.keys.pop(key, np.zeros(0))}).ids(key))
    tower.keys["clip.vision.is_deepstack_layers"] = np.isin(np.arange(tower.blocks), blocks)
    for name in list(tower.tensors):
        if (parts := re.fullmatch(r"v\.deepstack_merger\.([0-9]+)\.(.*)", name)) and int(parts[1]) < len(blocks):
            usual = f"v.deepstack.{blocks[int(parts[1])]}.{parts[2].removeprefix('linear_')}"
            tower.tensors[usual] = tower.tensors.pop(name)


def _split_frames(tower: Tower) -> None:
    """Split the 3D convolution, stored as `[outputs * channels, frames, height, width]`, into one for each frame."""
    stored = tower.get(name := "v.patch_embd.weight", 4)
    planes, frames, *patch = stored.shape
    if planes % 3 or frames != 2:
        raise ModelError(f"the vision tensor {name} is {list(stored.shape)}, and not of 3 channels and 2 frames")
    shape = (planes // 3, 3, *patch)
    tower.tensors[name] = TowerTensor(stored.dtype, shape, lambda: tower.data(stored)[:, 0])
    tower.tensors[f"{name}.1"] = TowerTensor(stored.dtype, shape, lambda: tower.data(stored)[:, 1])


def _fuse(tower: Tower, pattern: str, axes: int) -> None:
    """Join Q, K and V. Ollama may have quantized V alone, and then the result is F16."""
    names = [pattern.format(part) for part in "qkv"]
    first, *_ = parts = [tower.get(name, axes) for name in names]
    if any(part.shape != first.shape for part in parts):
        raise ModelError(f"the vision tensors {', '.join(names)} differ in shape")
    is_mixed = any(part.dtype != first.dtype for part in parts)

    def read() -> np.ndarray:
        if is_mixed:
            return np.concatenate([quant.decode(tower.data(x), x.dtype).astype(np.float16) for x in parts])
        return np.concatenate([tower.data(part) for part in parts])

    for name in names:
        del tower.tensors[name]
    shape = (3 * first.shape[0], *first.shape[1:])
    tower.tensors[pattern.format("qkv")] = TowerTensor("F16" if is_mixed else first.dtype, shape, read)


_GEMMA3_NAMES = {
    **{"v.patch_embedding.": "v.patch_embd.", "v.position_embedding.": "v.position_embd."},
    **{"v.post_layernorm.": "v.post_ln.", ".layer_norm": ".ln", ".attn_output.": ".attn_out.", "mm.mm_": "mm."},
    **{".mlp.fc1.": ".ffn_up.", ".mlp.fc2.": ".ffn_down."},
}
_PIXTRAL_NAMES = {
    **{"v.patch_conv.": "v.patch_embd.", "v.encoder_norm.": "v.pre_ln.", ".attn_output.": ".attn_out."},
    **{".attn_norm.": ".ln1.", ".ffn_norm.": ".ln2."},
    **{"mm.linear_": "mm.", "mm.norm.": "mm.input_norm.", ".merging_layer.": "."},
}
_QWEN3VL_NAMES = {
    **{"v.patch_embed.": "v.patch_embd.", "v.pos_embed.": "v.position_embd.", ".norm1.": ".ln1.", ".norm2.": ".ln2."},
    **{".mlp.linear_fc1.": ".ffn_up.", ".mlp.linear_fc2.": ".ffn_down."},
    **{"v.merger.norm.": "v.post_ln.", "v.merger.linear_fc1.": "mm.0.", "v.merger.linear_fc2.": "mm.2."},
}
_LAYOUTS: dict[str, tuple[Callable[[Tower], None], dict[str, str]]] = {
    "gemma3": (_gemma3, _GEMMA3_NAMES),
    "gemma4": (_gemma4, {"model.vision_tower.std_": "v.std_"}),
    "mistral3": (_pixtral, _PIXTRAL_NAMES),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), (_qwen3vl, _QWEN3VL_NAMES)),
}
