"""Kernels check no bounds, so a file that disagrees with itself must be refused while its graph is built."""

import re

import numpy as np
import pytest

from gpullm import LLM, ModelError, UnsupportedError
from gpullm.engine.batch import BatchKey
from gpullm.engine.graphs import StepGraph, StepKey
from gpullm.files import ModelFile
from gpullm.kv_cache import FULL, CacheTypes, KVCache
from gpullm.models import load_model
from tests.models import tiny

TRIES = 12  # for each row, of all its tensors


def trace(file):
    model = load_model(file)
    for task in ("logits",) if model.start_token is None else ("source", "logits"):
        StepGraph(model, KVCache(CacheTypes("F32", "F32"), {FULL: 1}), StepKey(batch=BatchKey(task=task)))
    model.refuse_unused()


def some(choices):
    return [choices[at] for at in np.random.default_rng(0).permutation(len(choices))[:TRIES]]


@pytest.mark.parametrize("name", tiny.ROWS)
def test_a_tensor_of_another_shape_is_named(name):
    file = ModelFile(tiny.path(name))
    unread = r"cross_attn_rel_b" + (r"|blk\.[23]\.attn_[kv]" if name == "gemma4" else "")
    for tensor in some([tensor for tensor in file.tensors if not re.search(unread, tensor)]):
        entry = file.tensors[tensor]
        file.tensors[tensor] = entry._replace(shape=(*entry.shape[:-1], entry.shape[-1] + 1))
        with pytest.raises(ModelError, match=re.escape(f"the tensor {tensor} is [")):
            trace(file)
        file.tensors[tensor] = entry


ONES = np.ones(tiny.HIDDEN_SIZE, np.float32)


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "error", "message"),
    [
        ("qwen2", {}, {"blk.0.attn_q_norm.weight": ONES}, UnsupportedError, "'blk.0.attn_q_norm.weight' is not a part"),
        ("qwen3", {}, {"blk.1.attn_k_norm.weight": None}, ModelError, "blk.1.attn_k_norm.weight is missing"),
        ("qwen3", {"attention.value_length": 16}, {}, UnsupportedError, "value_length differs from the keys'"),
        ("qwen3moe", {"expert_count": None}, {}, ModelError, "qwen3moe.expert_count is missing"),
        ("qwen3moe", {"expert_gating_func": 4}, {}, UnsupportedError, "expert_gating_func is 4; gpullm has"),
        ("qwen3moe", {"expert_group_count": 3}, {}, ModelError, "expert_group_count is 3, which makes no equal"),
        ("qwen3moe", {"leading_dense_block_count": 1}, {}, UnsupportedError, "leading_dense_block_count asks for"),
        ("qwen3moe", {"logit_scale": [[1], [1, 1]]}, {}, UnsupportedError, "logit_scale asks for what"),
        ("llama", {"attention.new_trick": 1}, {}, UnsupportedError, "llama.attention.new_trick asks .* KEY=none"),
        ("qwen35", {"ssm.v_head_reordered": False}, {}, UnsupportedError, "v_head_reordered asks for what"),
        ("qwen35", {"ssm.group_count": 3}, {}, ModelError, "group_count is 3, which does not divide 4"),
        ("qwen35", {"attention.recurrent_layers": [True]}, {}, ModelError, "recurrent_layers must be an array of 4"),
        ("qwen35", {"attention.causal": False}, {}, UnsupportedError, "a recurrent model is always causal"),
        ("qwen35", {"nextn_predict_layers": 4}, {}, ModelError, "nextn_predict_layers must be .* from 0 to 3"),
        ("modern-bert", {"attention.causal": True}, {}, UnsupportedError, "mean of a text needs .* not causal"),
        ("qwen4exp", {"attention.indexer.top_k": 6}, {}, ModelError, "no whole number of blocks of 4"),
        ("qwen4exp", {"attention.compress_ratios": [0, 0]}, {}, ModelError, "compress_ratios must give one size"),
        ("qwen4exp", {"ple.head_offsets": [0, 0, 0, 400]}, {}, ModelError, "do not fit in a table of 420 rows"),
        ("qwen4exp", {"ple.layer_multipliers": [1, 3]}, {}, ModelError, "layer_multipliers must have 3 unsigned"),
        ("gemma3", {"attention.shared_kv_layers": 2}, {}, UnsupportedError, "shared_kv_layers asks for what"),
        ("gemma4", {"attention.shared_kv_layers": 3}, {}, ModelError, "shared_kv_layers leaves layer 1 no cache"),
        ("gemma4", {}, {"rope_freqs.weight": None}, ModelError, "rope_freqs.weight is missing"),
        ("mistral3", {}, {"blk.0.ffn_norm_ada_up.weight": ONES}, UnsupportedError, "ffn_norm_ada_up.weight' is not a"),
        ("phi3", {}, {"rope_factors_short.weight": None}, ModelError, "rope_factors_short.weight is missing"),
        ("llama", {}, {"rope_freqs.weight": np.zeros(16, np.float32)}, ModelError, "rope_freqs.weight must be above"),
        ("llama", {"rope.freq_base": 1e-40}, {}, ModelError, "llama.rope give frequencies that are negative or"),
        ("gpt2", {"context_length": 1024}, {}, ModelError, r"position_embd.weight is \[512, 128\], but"),
        ("gpt-oss", {}, {"blk.0.attn_sinks.weight": None}, ModelError, "blk.0.attn_sinks.weight is missing"),
        ("inkling2", {"vocab_size_unpadded": 271}, {}, ModelError, "vocab_size_unpadded must be .* from 270 to 270"),
        ("inkling2_loop", {"attn_res.block_size": 2}, {}, ModelError, "the loop's ends must be multiples of"),
        ("inkling2_loop", {"loop.count": 9999}, {}, ModelError, "loop.count must be a whole number from 2 to 2048"),
        ("mamba", {"ssm.conv_kernel": 1}, {}, ModelError, "conv_kernel must be a whole number from 2"),
        ("mamba2", {"ssm.time_step_rank": 3}, {}, ModelError, "time_step_rank is 3, which does not divide 256"),
        ("mamba2", {"ssm.group_count": 3}, {}, ModelError, "group_count is 3, which does not divide 4"),
        ("lfm2", {"attention.causal": False}, {}, UnsupportedError, "a recurrent model is always causal"),
        ("rwkv6", {"wkv.head_size": 48}, {}, ModelError, "head_size is 48, which does not divide 128"),
        ("bert", {"hidden_activation": "relu"}, {}, UnsupportedError, "hidden_activation is 'relu'; the choices"),
        ("nomic-bert", {"moe_every_n_layers": 2}, {}, UnsupportedError, "moe_every_n_layers asks for what"),
        ("t5", {"decoder_start_token_id": 270}, {}, ModelError, "decoder_start_token_id must be .* from 0 to 269"),
        ("t5", {"decoder_block_count": 1}, {}, UnsupportedError, r"'dec.blk.1.\w+.weight' is not a part"),
        ("t5", {"attention.sliding_window": 8}, {}, UnsupportedError, "sliding.window"),
        ("t5", {"attention.causal": False}, {}, ModelError, "t5.attention.causal is false"),
    ],
)
def test_a_fault_is_named_before_anything_is_loaded(tmp_path, name, keys, tensors, error, message):
    path = tiny.write(tmp_path / "model.gguf", name, keys=keys, tensors=tensors)
    with pytest.raises(error, match=message):
        LLM(path, device="cpu", progress=lambda *report: pytest.fail("began to load"))


def test_an_unknown_key_can_be_removed_and_a_harmless_one_need_not_be(tmp_path):
    path = tiny.write(tmp_path / "model.gguf", "llama", keys={"new_trick": 1, "rope.scaling.finetuned": True})
    with LLM(path, device="reference", metadata_overrides={"llama.new_trick": None}) as llm:
        assert "llama.new_trick" not in llm.metadata
