"""GPT-2 and gpt-oss."""

from bench.shapes import Qwen3Moe, biased
from tests.models.rows import (
    EXPERTS,
    WINDOW,
    YARN,
    Row,
    WithLayerNorms,
    narrow,
    sized,
    ungated_ffn,
)


class GptOss(Qwen3Moe):
    architecture = "gpt-oss"

    def block(self, index):
        norms = self.vectors("attn_norm", "post_attention_norm")
        return norms | biased(self.attention() | self.ffn()) | {"attn_sinks": (self.heads,)}


class Gpt2(WithLayerNorms):
    architecture = "gpt2"

    def ends(self):
        return biased(super().ends()) | {"position_embd": (self.context, self.width)}

    def block(self, index):
        return biased(self.vectors("attn_norm", "ffn_norm") | self.fused_attention() | ungated_ffn(self))


ROWS = {
    "gpt2": Row(sized(Gpt2, kv_heads=4, tied=True)),
    "gpt-oss": Row(narrow(GptOss, window=WINDOW, **EXPERTS), YARN),
}
