"""The metadata keys of a file's architecture, by their short names."""

import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import numpy as np

from gpullm.errors import UnsupportedError
from gpullm.files import Metadata

Choice = TypeVar("Choice")

# Keys that may go unread, since the tensors say the same, or since they describe a part that the model lacks.
_HARMLESS = re.compile(
    r"""vocab_size | embedding_length_out | dense_[0-9]+_feat_(in|out) | ssm\.inner_size | token_shift_count
    | (expert_(shared_)?)?feed_forward_length | expert_(used_|shared_|group_used_)?count | expert_weights_scale
    | attention\.(head_count(_kv)? | head_dim | (key|value)_length(_swa)? | layer_norm_(rms_)?epsilon)
    | attention\.(sliding_window(_pattern)? | temperature_length) | full_attention_interval
    | rope\.(freq_base|dimension_count)(_swa)? | rope\.scale_linear
    | rope\.scaling\.(factor | finetuned | original_context_length)
    | rope\.scaling\.yarn_(beta_fast | beta_slow | ext_factor | attn_factor | log_multiplier | truncate)
    | classifier\.output_labels | normalize_embeddings | tensor_data_layout | decoder_start_token_id
    # For images and sound. In a model without M-RoPE, all its sections would hold the same position.
    | (vision|audio|mm)\..* | (image|video|audio|vision_start|vision_end)_token_(id|index) | spatial_merge_size
    | (rope\.)?(dimension_sections | mrope_sections? | mrope_interleaved)
    """,
    re.VERBOSE,
)
# Keys that change what a model computes, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale"), (0, 1)),
    **dict.fromkeys(("attention.output_scale", "attention.value_scale"), (0, 1)),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attention.temperature_scale"), (0,)),
    **dict.fromkeys(("attention.shared_kv_layers", "rope.scaling.alpha", "use_parallel_residual"), (0,)),
    **dict.fromkeys(("final_logit_softcapping", "router_logit_softcapping", "swiglu_clamp", "swiglu_clamp_exp"), (0,)),
    **dict.fromkeys(("moe_every_n_layers", "leading_dense_block_count"), (0,)),
    **dict.fromkeys(("expert_group_count", "expert_gating_func", "num_loops"), (0, 1)),
    **dict.fromkeys(("expert_weights_norm", "norm_top_k_prob", "attention.rope_pattern"), (1,)),
    **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.mscale", "ssm.v_head_reordered"), (1,)),
    **dict.fromkeys(("attn_logit_softcapping", "n_deepstack_layers", "swin_norm"), (0,)),
    "rope.scaling.type": ("none",),
    "classifier.activation": ("tanh",),
    "classifier.pooling_type": (2,),
}
_FOREIGN_PREFIXES = ("prism.hadamard.",)  # of keys that change the model but lack its architecture's prefix


class Settings:
    """Reads and checks an architecture's metadata keys, with the readers of `Metadata`.

    The architecture's own `defaults` take precedence over a caller's `default`.
    """

    def __init__(self, metadata: Metadata, defaults: Mapping[str, Any], stem: str | None = None) -> None:
        """Read the keys that start with `stem`, which by default is the architecture."""
        self._metadata, self.defaults = metadata, dict(defaults)
        self.architecture = metadata.text("general.architecture")
        self._stem = stem or self.architecture

    def name(self, key: str) -> str:
        """Return a key's full name."""
        return f"{self._stem}.{key}"

    def integer(self, key: str, default: int | None = None, **limits: int) -> int:
        """Read an integer. `limits` are the keyword arguments of `Metadata.integer`."""
        return self._metadata.integer(self.name(key), self.defaults.get(key, default), **limits)

    def real(self, key: str, default: float | None = None) -> float:
        """Read a real number."""
        return self._metadata.real(self.name(key), self.defaults.get(key, default))

    def positive(self, key: str, default: float | None = None) -> float:
        """Read a real number that must be above zero."""
        return self._metadata.positive(self.name(key), self.defaults.get(key, default))

    def flag(self, key: str, default: bool) -> bool:
        """Read a boolean."""
        return self._metadata.flag(self.name(key), self.defaults.get(key, default))

    def text(self, key: str, default: str | None = None) -> str:
        """Read a string."""
        return self._metadata.text(self.name(key), self.defaults.get(key, default))

    def choice(self, key: str, choices: Mapping[str, Choice], default: str) -> Choice:
        """Read a string, and return what it names."""
        if (name := self.text(key, default)) not in choices:
            raise UnsupportedError(f"{self.name(key)} is {name[:100]!r}; the choices are {', '.join(choices)}")
        return choices[name]

    def integers(self, key: str) -> list[int]:
        """Read an array of integers of any length, which is empty if the key is missing."""
        found = self._metadata.get(self.name(key), ())
        return list(map(int, self._metadata.numbers(self.name(key), np.size(found), 0)))

    def flags(self, key: str) -> list[bool] | None:
        """Read a boolean for each block, or return None if the key is not an array."""
        if not isinstance(self._metadata.get(self.name(key)), np.ndarray | list | tuple):
            return None
        return list(map(bool, self._metadata.numbers(self.name(key), self.integer("block_count"), 0)))

    def ignore(self, key: str) -> None:
        """Mark a key as having no effect in this architecture, so that it may go unread."""
        self._metadata.consulted.add(self.name(key))

    def refuse_unread(self, added: Collection[str]) -> None:
        """Refuse a key that nothing asked for, unless it is known to be harmless. The file may need what it says.

        An unknown key that a user has `added` is only a mistake in an override.
        """
        for key, found in self._metadata.items():
            short = key.removeprefix(self.name(""))
            if key in self._metadata.consulted or (short == key and not key.startswith(_FOREIGN_PREFIXES)):
                continue
            if key in added and short not in _NEUTRAL:
                continue
            # A tuple is an array of strings or of arrays.
            values = [None] if isinstance(found, tuple) else np.ravel(found).tolist()
            if not (_HARMLESS.fullmatch(short) or all(value in _NEUTRAL.get(short, ()) for value in values)):
                raise UnsupportedError(
                    f"the metadata key {key[:200]} asks for what gpullm's {self.architecture} does not do; to run the "
                    "file without it, override it with None, or pass --override-kv KEY=none"
                )
