"""The encoders, and T5."""

from tests.checkpoints import SIZES, VOCABULARY
from tests.conversion.configs import (
    Case,
    add_pooling,
    edit_json,
    pooled,
)


def _as_nomic_saves_it(folder, model):
    """Use Nomic's config.json, which predates transformers' class. llama.cpp's converter reads only its names."""
    add_pooling(folder, pooling_mode="mean")
    config = {"n_embd": 96, "n_head": 6, "n_inner": 144, "n_layer": 2, "n_positions": 8192, "vocab_size": VOCABULARY}
    config |= {"activation_function": "swiglu", "layer_norm_epsilon": 1e-12, "type_vocab_size": 2}
    config |= dict.fromkeys(("causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False)
    config |= {"rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False}
    edit_json(folder / "config.json", **config, rotary_emb_scale_base=None)


_BERT = {key: value for key, value in SIZES.items() if key != "num_key_value_heads" and "token" not in key}
_ROBERTA = _BERT | {"type_vocab_size": 1}
_MODERN_BERT = _BERT | {
    **{"num_hidden_layers": 3, "local_attention": 8, "num_labels": 1},
    **{"pad_token_id": 2, "bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 1, "sep_token_id": 1},
}
_EMBEDDING_GEMMA = SIZES | {
    **{"head_dim": 32, "query_pre_attn_scalar": 32, "bos_token_id": 2, "use_bidirectional_attention": True},
    **{"sliding_window": 8, "num_hidden_layers": 6},
}
_T5 = {
    **{"d_model": 96, "d_kv": 8, "d_ff": 144, "num_heads": 6, "num_layers": 3, "num_decoder_layers": 2},
    **{"vocab_size": VOCABULARY, "decoder_start_token_id": 0},
}

EMBEDDERS = {
    "bert": Case("BertModel", "cased", _BERT, pooled("cls_token")),
    "roberta": Case(
        "RobertaModel", "roberta", _ROBERTA | {"pad_token_id": 2, "eos_token_id": 1}, pooled("mean_tokens")
    ),
    "mpnet": Case("MPNetModel", "mpnet", _BERT, pooled("mean_tokens")),
    "modern-bert": Case("ModernBertModel", "modern-bert", _MODERN_BERT, pooled("cls_token")),
    "gemma-embedding": Case("Gemma3TextModel", "gemma", _EMBEDDING_GEMMA, pooled("mean_tokens")),
    "nomic-bert": Case("NomicBertModel", "uncased", _BERT | {"max_position_embeddings": 2048}, _as_nomic_saves_it),
}
RERANKERS = {
    "xlm-r-reranker": Case("XLMRobertaForSequenceClassification", "xlm-r", _ROBERTA | {"num_labels": 1}),
    "modern-bert-reranker": Case(
        "ModernBertForSequenceClassification", "modern-bert", _MODERN_BERT | {"classifier_pooling": "mean"}
    ),
    "cross-encoder": Case("BertForSequenceClassification", "uncased", _BERT | {"num_labels": 1}),
}
TRANSLATORS = {
    "t5": Case("T5ForConditionalGeneration", "t5", _T5),
    "flan-t5": Case(
        "T5ForConditionalGeneration", "t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    ),
}
