"""Files hold the same model in several ways, and adapters change it without changing the file."""

import re

import numpy as np
import pytest

from gpullm import LLM, ModelError
from tests.comparing import relative_error
from tests.engine.small import write_lora
from tests.models import tiny
from tests.models.llama_cpp_outputs import TEXTS, TOKENS, expected, run


def joined(whole, *parts):
    def change(tensors):
        for first in [name for name in tensors if f".{parts[0]}." in name]:
            names = [first.replace(parts[0], part) for part in parts]
            axis = -1 if first.endswith("bias") else -2
            tensors[first.replace(parts[0], whole)] = np.concatenate([tensors[name] for name in names], axis)
            tensors |= dict.fromkeys(names)

    return change


def without(pattern):
    return lambda tensors: tensors.update({name: None for name in tensors if re.search(pattern, name)})


def with_a_tensor_for_each_expert(tensors):
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{at}"): expert for at, expert in enumerate(tensors[name])} | {name: None}


def with_a_block_that_predicts_further(tensors):
    tensors |= {name.replace("blk.3.", "blk.4."): tensors[name] for name in list(tensors) if "blk.3." in name}
    tensors["blk.4.nextn.eh_proj.weight"] = np.ones((tiny.HIDDEN_SIZE, 2 * tiny.HIDDEN_SIZE), np.float32)


def with_scales(tensors):
    """As NVFP4 files have them."""
    for name in [name for name in tensors if re.search(r"(_exps|attn_q|attn_qkv|ssm_out)\.weight", name)]:
        scales = np.arange(2, 2 + np.prod(tensors[name].shape[:-2]), dtype=np.float32)
        tensors[name] = (tensors[name] / scales.reshape(-1, 1, 1)).reshape(tensors[name].shape)
        tensors |= {name.replace("weight", suffix): scales for suffix in ("scale", "input_scale")}


NEXT = {"block_count": 5, "nextn_predict_layers": 1}
LAYOUTS = {
    "fused Q, K and V with biases": ("qwen2", {}, joined("attn_qkv", "attn_q", "attn_k", "attn_v")),
    "fused Q, K and V in shared layers": ("gemma4", {}, joined("attn_qkv", "attn_q", "attn_k", "attn_v")),
    "fused gate of the delta net": ("qwen35", {}, joined("attn_qkv_gate", "attn_qkv", "attn_gate")),
    "fused rate and step": ("qwen35", {}, joined("ssm_beta_alpha", "ssm_beta", "ssm_alpha")),
    "fused experts": ("qwen35moe", {}, joined("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")),
    "experts apart": ("mixtral", {}, with_a_tensor_for_each_expert),
    "scales": ("qwen35moe", {}, with_scales),
    "no keys in shared layers": ("gemma4", {}, without(r"blk\.[23]\.attn_[kv]")),
    "a list of recurrent layers": (
        "qwen35moe",
        {"attention.recurrent_layers": [True, False, True], "full_attention_interval": None},
        None,
    ),
    "a list of windowed layers": ("gemma3", {"attention.sliding_window_pattern": [True] * 5 + [False]}, None),
    "nextn with its tensors": ("qwen35", NEXT, with_a_block_that_predicts_further),
    "nextn without them": ("qwen35", NEXT, None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_another_layout_is_the_same_model(tmp_path, layout):
    name, keys, change = LAYOUTS[layout]
    tensors = tiny.weights(name)
    if change:
        change(tensors)
    path = tiny.write(tmp_path / "model.gguf", name, keys=keys, tensors=tensors)
    assert relative_error(run(name, path), expected(name)) < 1e-4


def test_qwen_3_5_projects_its_embeddings_if_it_has_the_matrix(tmp_path):
    matrix = np.random.default_rng(0).normal(size=(24, tiny.HIDDEN_SIZE)).astype(np.float32)
    path = tiny.write(tmp_path / "model.gguf", "qwen35", tensors={"cls.output.weight": matrix})
    with LLM(tiny.path("qwen35"), device="reference") as plain, LLM(path, device="reference") as projecting:
        vectors = plain.embed(TEXTS, normalize=False) @ matrix.T
        assert relative_error(projecting.embed(TEXTS, normalize=False), vectors) < 1e-4


def test_an_expert_that_is_never_chosen_is_never_read(tmp_path, device):
    tensors, results = tiny.weights("gpt-oss"), []
    for poison in (0, np.nan):
        for name, values in tensors.items():
            if "_exps" in name or "gate_inp.bias" in name:
                values[2] = poison if "_exps" in name else -1e4
        path = tiny.write(tmp_path / f"{poison}.gguf", "gpt-oss", tensors=tensors)
        with LLM(path, device=device, kv_cache_type="f32") as llm, llm.sequence() as sequence:
            results.append([sequence.append(TOKENS[:12]), sequence.append(TOKENS[12:13])])
    assert np.array_equal(*results)


def outputs(llm, name, adapters=()):
    match tiny.ROWS[name].task:
        case "vectors":
            return llm.embed(TEXTS, adapters=adapters)
        case "scores":
            return llm.rerank("a", ["b", "c d"], adapters=adapters)[None]
    with llm.sequence(adapters=adapters) as sequence:
        return np.concatenate([sequence.append(TOKENS[:12]), sequence.append(TOKENS[12:15])])


def low_rank(matrices, rank=3):
    random, factors = np.random.default_rng(0), {}
    for name, matrix in matrices.items():
        *stack, rows, columns = matrix.shape
        factors[f"{name}.lora_a"] = random.normal(0, matrix.std(), (*stack, rank, columns)).astype(np.float32)
        factors[f"{name}.lora_b"] = random.normal(0, 0.2, (*stack, rows, rank)).astype(np.float32)
    return factors


NO_PRODUCTS = r"embd|token_types|bias|ssm_a$|conv1d|rel_b|lerp|time_mix_(w2|first)"


@pytest.mark.parametrize(
    "name", ["qwen35moe", "gemma4-experts", "phi3", "gpt2", "gpt-oss", "mamba", "rwkv6", "bert-reranker", "t5"]
)
def test_a_lora_of_every_product_equals_the_merged_weights(tmp_path, name):
    # As in llama.cpp, a matrix's scale does not reach what a LoRA adds.
    tensors = {key: values**0 if "exps.scale" in key else values for key, values in tiny.weights(name).items()}
    matrices = {key: values for key, values in tensors.items() if values.ndim > 1 and not re.search(NO_PRODUCTS, key)}
    factors = low_rank(matrices)
    merged = tensors | {key: matrices[key] + factors[f"{key}.lora_b"] @ factors[f"{key}.lora_a"] for key in matrices}
    lora = write_lora(tmp_path / "lora.gguf", factors, None, tiny.ROWS[name].shape.architecture)
    options = {"device": "reference", "kv_cache_type": "f32"}
    with LLM(tiny.write(tmp_path / "merged.gguf", name, tensors=merged), **options) as llm:
        wanted = outputs(llm, name)
    with LLM(tiny.write(tmp_path / "model.gguf", name, tensors=tensors), **options) as llm:
        assert relative_error(outputs(llm, name, [llm.load_adapter(lora)]), wanted) < 1e-4
        assert relative_error(outputs(llm, name), wanted) > 0.05


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("gpt2", "position_embd"), ("mamba", "blk.0.ssm_conv1d"), ("gemma4", "per_layer_token_embd")],
)
def test_a_lora_of_a_tensor_that_is_no_product_is_refused(tmp_path, name, tensor):
    factors = low_rank({f"{tensor}.weight": tiny.weights(name)[f"{tensor}.weight"]})
    with LLM(tiny.path(name), device="reference") as llm, pytest.raises(ModelError, match=f"{tensor}.*changes nothing"):
        llm.load_adapter(write_lora(tmp_path / "lora.gguf", factors, None, name))


def test_vectors_stand_in_for_gemma_s_embeddings_after_their_scale():
    vectors = tiny.weights("gemma3")["token_embd.weight"][TOKENS[:5]] * tiny.HIDDEN_SIZE**0.5
    with LLM(tiny.path("gemma3"), device="reference", kv_cache_type="f32") as llm:
        assert relative_error(llm.sequence().append_embeddings(vectors), llm.sequence().append(TOKENS[:5])) < 1e-4


def test_vectors_get_the_padding_token_s_inputs_in_gemma_4_s_layers():
    vectors = tiny.weights("gemma4")["token_embd.weight"][[0] * 3] * tiny.HIDDEN_SIZE**0.5
    with LLM(tiny.path("gemma4"), device="reference", kv_cache_type="f32") as llm:
        assert relative_error(llm.sequence().append_embeddings(vectors), llm.sequence().append([0] * 3)) < 1e-4


def test_lfm2_colbert_projects_each_token_s_vector(tmp_path):
    matrix = np.random.default_rng(0).normal(0, 0.1, (32, tiny.HIDDEN_SIZE)).astype(np.float32)
    vectors = []
    for path in (tiny.path("lfm2"), tiny.write(tmp_path / "model.gguf", "lfm2", tensors={"dense_2.weight": matrix})):
        with LLM(path, device="reference", kv_cache_type="f32") as llm:
            vectors.append(llm.embed([TOKENS[:5]], pooling="none", normalize=False))
    assert relative_error(vectors[1], vectors[0] @ matrix.T) < 1e-4
