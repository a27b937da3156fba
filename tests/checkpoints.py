"""Tiny seeded checkpoints, saved by transformers itself."""

from pydoc_data.topics import topics

import tokenizers
import torch
import transformers

TEXT = [topics[name] for name in ("objects", "naming", "exceptions")]


def save_checkpoint(folder, family="Llama", *, dtype=torch.float32, shard_size="1GB", **settings):
    """Gives the model in float32, with the weights as they were saved."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(TEXT, vocab_size=400, special_tokens=["<s>", "</s>"], show_progress=False)
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer, bos_token="<s>", eos_token="</s>"
    )
    wrapped.save_pretrained(folder)

    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 144, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        **{
            **sizes,
            "vocab_size": 407,
            "num_hidden_layers": 2,
            "max_position_embeddings": 1024,
            "bos_token_id": 0,
            "eos_token_id": 1,
            **settings,
        }
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Large enough that attention is sharp, so that a wrong position or head shows in the logits.
            parameter.normal_(float("norm" in name), 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0].numpy()
