"""A tiny transformers model for each architecture, and for each way in which its published checkpoints differ."""

from tests.collecting import collected
from tests.conversion import configs

DECODERS = collected(configs, "DECODERS")
EMBEDDERS = collected(configs, "EMBEDDERS")
RERANKERS = collected(configs, "RERANKERS")
TRANSLATORS = collected(configs, "TRANSLATORS")
HEADS = collected(configs, "HEADS")  # which are no whole models
CASES = DECODERS | EMBEDDERS | RERANKERS | TRANSLATORS
