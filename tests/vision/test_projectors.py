"""Each projector's tiny checkpoint, through either converter, computes what it does in transformers."""

import numpy as np
import pytest
import torch

from gpullm import LLM, Chat
from tests.comparing import relative_error
from tests.vision.checkpoints import CASES, picture

REPLY = np.random.default_rng(0).integers(20, 300, 12).tolist()
MESSAGES = [
    {"role": "user", "content": [{"type": "image", "image": picture(90, 50)}, {"type": "text", "text": "A name?"}]},
    {"role": "assistant", "content": "Objects"},
    {"role": "user", "content": [{"type": "text", "text": "Or"}, {"type": "image", "image": picture(7, 19)}]},
]


def expected_logits(model, inputs, reply=REPLY):
    """Return transformers' logits at the prompt's last token, and at each of a reply."""
    inputs = inputs | {"input_ids": torch.cat([inputs["input_ids"], torch.tensor([reply])], dim=1)}
    for key, value in (("attention_mask", 1), ("token_type_ids", 0), ("mm_token_type_ids", 0)):
        if key in inputs:
            inputs[key] = torch.nn.functional.pad(inputs[key], (0, len(reply)), value=value)
    with torch.no_grad():
        if model.config.model_type == "gemma4_unified":
            # Its `forward` alone would lift the causal mask in every layer. These masks do so only in the sliding ones,
            # as its documentation, Gemma 4's own class and llama.cpp have it.
            embeddings, types = model.get_input_embeddings()(inputs["input_ids"]), inputs["mm_token_type_ids"]
            inputs["attention_mask"] = model.create_masks_for_generate(
                model.config, embeddings, None, None, None, types
            )
        return model(**inputs).logits[0, -len(reply) - 1 :].numpy()


def logits(llm, tokens, reply=REPLY):
    """Return the same from gpullm, with a chunk of the reply and then two decode steps."""
    with llm.sequence() as sequence:
        parts = [sequence.append(tokens)]
        return np.concatenate(parts + [sequence.append(part, all_logits=True) for part in np.split(reply, [-2, -1])])


def loaded(converted, name, **options):
    files = {"model": converted(f"{name}+vision"), "mmproj": converted(f"{name}+vision", mmproj=True)}
    return LLM(**{"threads": 1, "kv_cache_type": "f32", "context_length": 512, "device": "cpu"} | files | options)


@pytest.mark.parametrize("converter", ["ours", "theirs"])
@pytest.mark.parametrize("name", CASES)
def test_a_chat_gives_transformers_tokens_and_logits(request, saved, name, converter):
    (folder, model), changes, options = saved(f"{name}+vision"), {}, {}
    if converter == "theirs":  # which drops the processor's limits, so that the published ones apply
        if CASES[name].projector == "qwen3vl_merger":
            changes, options = (
                {"size": {"shortest_edge": 64 * 8**2, "longest_edge": 90 * 8**2}},
                {"image_max_tokens": 90},
            )
        elif CASES[name].projector.startswith("gemma4"):
            options = {"image_max_tokens": 70}
    inputs = CASES[name].inputs(folder, MESSAGES, **changes)
    with loaded(request.getfixturevalue(converter), name, **options) as llm:
        tokens = llm.tokenize(Chat(MESSAGES))
        assert [model.config.image_token_id if token < 0 else token for token in tokens] == inputs["input_ids"][
            0
        ].tolist()
        assert relative_error(logits(llm, tokens), expected_logits(model, inputs)) < 1e-4
