"""Muse Glimmer."""

from bench.shapes import Gemma2
from tests.models.rows import WINDOW, Row, narrow


class MuseGlimmer(Gemma2):
    architecture = "muse-glimmer"

    def block(self, index):
        return super().block(index) | self.head_norms() | {"attn_gate": self.attention()["attn_q"]}


ROWS = {
    "muse-glimmer": Row(
        narrow(MuseGlimmer, window=WINDOW),
        {"attention.sliding_window_pattern": [True, False], "logit_scale": 2.0, "final_logit_softcapping": 5.0},
    )
}
