"""Conversion keeps a checkpoint's draft head, and Gemma 4's assistant guesses what it does in transformers."""

import shutil

import safetensors.torch
import torch

from gpullm import LLM
from gpullm.conversion.convert import convert
from gpullm.conversion.recoding import Options
from gpullm.files.checkpoint import Checkpoint
from gpullm.progress import no_progress
from tests.conversion.configs import edit_json
from tests.engine.small import greedy
from tests.engine.test_mtp import drafts_seen


def test_the_mtp_head_is_kept_if_the_tensors_have_one_whatever_the_config_says(saved, ours, tmp_path):
    folder = shutil.copytree(saved("qwen35")[0], tmp_path / "fine-tune")
    weights = safetensors.torch.load_file(path := folder / "model.safetensors")
    safetensors.torch.save_file({name: x for name, x in weights.items() if not name.startswith("mtp.")}, path)
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    convert(Checkpoint(folder), tmp_path / "model.gguf", "F32", Options(threads=1), no_progress)
    with LLM(ours("qwen35"), device="reference") as whole, LLM(tmp_path / "model.gguf", device="reference") as stripped:
        assert whole.has_draft and not stripped.has_draft


def test_the_assistant_guesses_what_it_does_in_transformers(saved, ours):
    model, assistant, prompt = saved("gemma4-experts")[1], saved("gemma4-assistant")[1], [5, 60, 70, 80, 90]
    options = {"draft": ours("gemma4-assistant"), "device": "reference", "kv_cache_type": "f32"}
    with LLM(ours("gemma4-experts"), **options) as llm, drafts_seen(6) as seen:
        guesses = llm.generate(prompt, greedy(9)).tokens[:1]
    with torch.no_grad():
        output = model.model(torch.tensor([prompt]), return_shared_kv_states=True)
        cache, position = output.shared_kv_states, torch.tensor([[len(prompt)]])
        for _ in range(6):
            inputs = [model.get_input_embeddings()(torch.tensor([guesses[-1:]])), output.last_hidden_state[:, -1:]]
            output = assistant(inputs_embeds=torch.cat(inputs, -1), position_ids=position, shared_kv_states=cache)
            guesses.append(output.logits.argmax().item())
    assert seen[0] == guesses[1:] and len(set(guesses)) > 2
