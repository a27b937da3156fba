"""Muse Glimmer."""

from tests.conversion.configs import TOWER, WIDE_HEADS, Case, wrapped

_TEXT = WIDE_HEADS | {"sliding_window": 8, "final_logit_softcapping": 2.0, "output_multiplier": 0.7}
_PROJECTOR = {"out_hidden_size": 64, "projector_hidden_size": 16}

DECODERS = {"muse-glimmer": Case("MuseGlimmerForConditionalGeneration", "gpt-4o", wrapped(_TEXT, TOWER, **_PROJECTOR))}
