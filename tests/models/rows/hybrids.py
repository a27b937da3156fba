"""Mamba-2, and the hybrids of attention with it or with short convolutions."""

from functools import partial

from bench.shapes import Mamba2, NemotronH, Shape
from tests.models.rows import Row, headless, narrow, sized


class Lfm2(Shape):
    architecture = "lfm2"

    def keys(self):
        kv_heads = [self.kv_heads * (index % 2) for index in range(self.layers)]
        return super().keys() | {"attention.head_count_kv": kv_heads, "shortconv.l_cache": 3}

    def ends(self):
        return self.vectors("token_embd_norm")

    def block(self, index):
        width = self.width
        convolution = {"conv": (width, 3), "in_proj": (3 * width, width), "out_proj": (width, width)}
        convolution = {f"shortconv.{name}": sizes for name, sizes in convolution.items()}
        mixer = self.attention() | self.head_norms(width // self.heads) if index % 2 else convolution
        return self.vectors("attn_norm", "ffn_norm") | mixer | self.ffn()


STATES = {"state_size": 16, "groups": 2}
nemotron = partial(narrow, **STATES)

ROWS = {
    "mamba2": Row(headless(Mamba2, feed_forward=0, **STATES)),
    "nemotron_h": Row(nemotron(NemotronH, 4, pattern="M*-")),
    "lfm2": Row(sized(Lfm2, 3, tied=True)),
}
