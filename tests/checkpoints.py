"""Tiny seeded checkpoints, saved by transformers itself."""

import re
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers

TEXT = [topics[name] for name in ("objects", "naming", "exceptions")]
VOCABULARY = 407
SIZES = {
    **{"hidden_size": 96, "intermediate_size": 144, "num_attention_heads": 6, "num_key_value_heads": 2},
    **{"vocab_size": VOCABULARY, "num_hidden_layers": 2, "max_position_embeddings": 1024},
    **{"bos_token_id": 0, "eos_token_id": 1},
}

_MULTIPLIERS = re.compile(r"(norm|ln_)\w*\.weight|scale$|layer_scalar", re.IGNORECASE)


def save_checkpoint(folder, family="Llama", *, dtype=torch.float32, shard_size="1GB", **settings):
    """Save a decoder and its tokenizer, and return the model in float32 with the weights as they were saved."""
    save_tokenizer(folder)
    model = seeded(f"{family}ForCausalLM", **SIZES | settings)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return type(model).from_pretrained(folder, dtype=torch.float32)


def save_tokenizer(folder):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(TEXT, vocab_size=400, special_tokens=["<s>", "</s>"], show_progress=False)
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer, bos_token="<s>", eos_token="</s>"
    )
    wrapped.save_pretrained(folder)


def seeded(class_name, **settings):
    """Return a model with weights large enough for sharp attention, so a wrong position or head shows in the logits."""
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**settings))
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    with torch.no_grad():
        for name, parameter in (*model.named_parameters(), *scalars):
            parameter.normal_(float(bool(_MULTIPLIERS.search(name))), 0.15)
    return model.eval()


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0].numpy()
