"""The converter for Pixtral, the vision tower of Mistral 3."""

import re

import numpy as np

from gpullm.conversion.family import Keys
from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.conversion.rope import interleaved
from gpullm.conversion.tower import Tower
from gpullm.errors import ModelError
from gpullm.files import Metadata
from gpullm.files.checkpoint import Checkpoint

_ACTIVATIONS = "gelu", "gelu_pytorch_tanh", "silu"
_BREAK = "[IMG_BREAK]"


class Pixtral(Tower):
    """The converter for `pixtral`. The file also has the text model's embedding of the token between two rows."""

    model_types = ("mistral3",)
    defaults = {
        **{"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16},
        **{"image_size": 1024, "patch_size": 16, "hidden_act": "gelu", "layer_norm_eps": 1e-5},
    }
    processor_defaults = {
        **{"resample": 3, "size": {"longest_edge": 1024}},
        **{"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]},
    }
    fixed = {"model_type": ["pixtral"], "hidden_act": _ACTIVATIONS}
    modules = {
        **{"patch_conv": "v.patch_embd", "ln_pre": "v.pre_ln", "norm": "mm.input_norm"},
        **{"patch_merger.merging_layer": "mm.patch_merger", "linear_1": "mm.1", "linear_2": "mm.2"},
    }
    layer_modules = {
        "attention_norm": "ln1",
        **{f"attention.{role}_proj": f"attn_{role}" for role in "qkv"},
        "attention.o_proj": "attn_out",
        "ffn_norm": "ln2",
        **{f"feed_forward.{role}_proj": f"ffn_{role}" for role in ("gate", "up", "down")},
    }

    def settings(self) -> Keys:
        outer, activation = Metadata(self.folder.config), self.config["hidden_act"]
        self.require(outer, "vision_feature_layer", -1, self.layers)
        self.require(outer, "projector_hidden_act", *_ACTIVATIONS)
        return super().settings() | {
            "projector_type": "pixtral",
            "use_gelu": activation != "silu" or None,
            "use_silu": activation == "silu" or None,
            "rope.freq_base": self.rope_base(10000),
            "vision.activation": activation,
            "vision.spatial_merge_size": outer.integer("spatial_merge_size", 2),
            "vision.preproc_image_size": self.size("size", "longest_edge"),
            "vision.projector.activation": outer.text("projector_hidden_act", "gelu"),
            "vision.projector.layer_norm_epsilon": self.text.config.positive("rms_norm_eps"),
        }

    def adapt(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if re.search(r"\.attn_[qk]\.", name):
            tensor = interleaved(tensor, self.config["hidden_size"] // self.config["num_attention_heads"])
        return {name: tensor}

    def tensors(self, checkpoint: Checkpoint) -> dict[str, LazyTensor]:
        names = [name for name in checkpoint.shapes if name.endswith("embed_tokens.weight")]
        if not names or (token := self.text.vocabulary.ids.get(_BREAK)) is None:
            raise ModelError(f"there is no embedding of the token {_BREAK}")
        embedding = self.stored(checkpoint, names[0])
        return super().tensors(checkpoint) | {"v.token_embd.img_break": embedding.gather(np.array(token))}
