"""A LoRA that PEFT has made gives PEFT's outputs, and what cannot be applied is refused by name."""

import copy
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from gpullm import LLM, ModelError, UnsupportedError
from tests.checkpoints import TEXT, logits_of
from tests.comparing import relative_error
from tests.conversion.cases import EMBEDDERS, TRANSLATORS
from tests.conversion.configs import edit_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = np.random.default_rng(0).integers(5, 300, 12).tolist()
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
# Permuted rows; Conv1D and a tied LM head; permuted columns and fused matrices; stacks of experts.
USUAL = ["llama3", "gpt2", "qwen35", "mixtral"]
OTHERS = [
    *("gemma2", "gemma4-experts", "phi3", "gpt-oss", "llama4", "granitemoe", "granitehybrid-dense", "nemotron_h_moe"),
    *("qwen3next", "qwen4exp", "deepseek-v3", "mistral-small", "muse-glimmer", "inkling2_loop"),
    *("flan-t5", "mpnet", "nomic-bert", "gemma-embedding"),
]
# The modules that gpullm or PEFT refuses, beside the vision towers.
LEFT_OUT = {
    **dict.fromkeys(("granitehybrid-dense", "nemotron_h_moe"), ("out_proj",)),
    **{"deepseek-v3": ("kv_b_proj",), "llama4": ("router",), "mpnet": ("pooler",), "flan-t5": ("shared",)},
    **{"muse-glimmer": ("embed",), "inkling2_loop": ("embed", "lm_head")},
}


def adapted(model, *, deviation=0.08, **settings):
    """Return a copy of a model with a seeded LoRA."""
    import peft  # which takes seconds, so not while tests are collected

    torch.manual_seed(1)
    wrapped = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **settings}))
    for name, parameter in wrapped.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, deviation)
    return wrapped.eval()


def logits(llm, adapter, tokens=TOKENS):
    with llm.sequence(adapters=adapter) as sequence:
        return sequence.append(tokens, all_logits=True)


def opened(path):
    return LLM(path, device="reference", kv_cache_type="f32", context_length=64, draft=None)


@pytest.fixture(scope="module")
def llm(ours):
    with opened(ours("llama3")) as llm:
        yield llm


@pytest.fixture(scope="module")
def llama(saved):
    return saved("llama3")[1]


@pytest.fixture(scope="module")
def plain(llama, tmp_path_factory):
    """Return a plain LoRA's folder, and its logits."""
    model = adapted(llama, target_modules=["q_proj", "v_proj", "embed_tokens"])
    model.save_pretrained(folder := tmp_path_factory.mktemp("peft") / "style")
    return folder, logits_of(model, TOKENS)


@pytest.fixture
def folder(plain, tmp_path):
    return shutil.copytree(plain[0], tmp_path / "style")


@pytest.mark.parametrize("name", [*USUAL, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_a_lora_of_every_matrix_gives_peft_s_outputs(saved, ours, tmp_path, name):
    base, left_out = saved(name)[1], ("vis", "multi_modal", *LEFT_OUT.get(name, ()))
    modules = [
        path
        for path, module in base.named_modules()
        if isinstance(module, torch.nn.Linear | transformers.Conv1D) or module is base.get_input_embeddings()
        if not any(part in path for part in left_out)
    ]
    stacks = [path for path, values in base.named_parameters() if values.ndim == 3 and ".experts." in path]
    (model := adapted(base, target_modules=modules, target_parameters=stacks)).save_pretrained(tmp_path)
    with opened(ours(name)) as llm, torch.no_grad():
        adapter, ids = llm.load_adapter(tmp_path), torch.tensor([TOKENS])
        if name in EMBEDDERS:
            actual = llm.embed(ids, pooling="none", normalize=False, adapters=[adapter])
            expected = model(ids).last_hidden_state[0].numpy()
        elif name in TRANSLATORS:
            actual = llm.sequence(adapters=adapter).append(TOKENS)
            expected = model(ids, decoder_input_ids=torch.tensor([[0]])).logits[0].numpy()
        else:
            actual, expected = logits(llm, adapter), logits_of(model, TOKENS)
    assert relative_error(actual, expected) < 1e-4


def test_each_module_has_its_own_rank_and_alpha_from_a_folder_or_from_arrays(llm, llama, tmp_path):
    patterns = {"rank_pattern": {"k_proj": 2, r"layers\.1\..*up_proj": 7}, "alpha_pattern": {"^model.*0.*q_proj": 1}}
    model = adapted(llama, target_modules="all-linear", use_rslora=True, **patterns)
    model.save_pretrained(tmp_path)
    parameters = {name: values for name, values in model.named_parameters() if values.requires_grad}
    for adapter in (llm.load_adapter(tmp_path), llm.load_adapter(parameters, config=model.peft_config["default"])):
        assert relative_error(logits(llm, adapter), logits_of(model, TOKENS)) < 1e-4


def test_arrays_without_a_config_have_a_factor_of_one(llm, plain):
    arrays = safetensors.torch.load_file(plain[0] / "adapter_model.safetensors")
    adapter = llm.load_adapter({name: values.numpy() for name, values in arrays.items() if "lora" in name}, scale=1.5)
    assert relative_error(logits(llm, adapter), plain[1]) < 1e-4
    assert (adapter.name, adapter.path) == ("arrays", None)


def test_experts_may_be_modules_of_their_own_or_stacks_as_older_versions_of_peft_saved_them(saved, ours):
    model = adapted(saved("mixtral")[1], target_modules=[], target_parameters=["experts.down_proj"])
    new = {name: values.detach() for name, values in model.named_parameters() if "lora_" in name}
    singles, old = {}, {}
    for stem in {name.partition(".lora_")[0] for name in new}:
        down, up = (
            new[f"{stem}.lora_A.default.weight"].view(5, 4, -1),
            new[f"{stem}.lora_B.default.weight"].view(-1, 4, 5),
        )
        old[f"{stem}.lora_A.weight"] = up.permute(2, 1, 0).flatten(0, 1)
        old[f"{stem}.lora_B.weight"] = down.permute(2, 1, 0).flatten(1)
        for expert in range(5):
            module = f"{stem.replace('mlp', 'block_sparse_moe')}.{expert}.w2"
            singles |= {f"{module}.lora_A.weight": down[expert], f"{module}.lora_B.weight": up[..., expert]}
    with opened(ours("mixtral")) as llm:
        for arrays in (singles, old):
            adapter = llm.load_adapter(arrays, config={"r": 4, "lora_alpha": 6})
            assert relative_error(logits(llm, adapter), logits_of(model, TOKENS)) < 1e-4


def test_a_module_that_training_never_reached_need_not_exist(llm, plain, folder):
    tower = "base_model.model.model.vision_tower.layers.0.self_attn.q_proj"
    change(folder, {f"{tower}.lora_A.weight": torch.ones(4, 16), f"{tower}.lora_B.weight": torch.zeros(16, 4)})
    assert relative_error(logits(llm, llm.load_adapter(folder)), plain[1]) < 1e-4


def test_a_folder_goes_wherever_an_adapter_s_file_does(llm, ours, plain, folder, hub):
    config = folder / "adapter_config.json"
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    hub.files = {file.name: file.read_bytes() for file in folder.iterdir()}
    for source, name in [(str(folder), "style"), (config, config.name), ("owner/tiny", "owner/tiny")]:
        assert (adapter := llm.load_adapter(source)).name == name
        assert relative_error(logits(llm, adapter), plain[1]) < 1e-4
    for name in ("style", "owner/tiny"):
        (modelfile := folder.with_name("Modelfile")).write_text(f"FROM {ours('llama3')}\nADAPTER {name}")
        with opened(modelfile) as preset:
            assert relative_error(logits(preset, None), plain[1]) < 1e-4
    for model in (folder, "owner/tiny"):
        with pytest.raises(ModelError, match="is a PEFT adapter; load its base model"):
            LLM(model, device="reference")


def change(folder, tensors):
    arrays = safetensors.torch.load_file(path := folder / "adapter_model.safetensors")
    safetensors.torch.save_file({name: x.clone() for name, x in (arrays | tensors).items() if x is not None}, path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora to True, and DoRA is not supported"),
        ({"modules_to_save": ["lm_head"]}, r"modules_to_save to \['lm_head'\]"),
        ({"lora_bias": True}, "lora_bias to True"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "Activated LoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, "'pissa_niter_4', PEFT also changes the base model"),
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"use_future": True}, "use_future to True, and gpullm does not apply that"),
        ({"r": 8}, "has a rank of 4, but r and rank_pattern give it 8"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 2}}, r"alpha_pattern has '\('"),
        ({"rank_pattern": [2]}, r"rank_pattern cannot be \[2\]"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_setting_that_cannot_be_applied_is_named(llm, folder, settings, message):
    edit_json(folder / "adapter_config.json", **settings)
    with pytest.raises((ModelError, UnsupportedError), match=f"^{folder}: .*{message}"):
        llm.load_adapter(folder)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({f"{Q_PROJ}.lora_magnitude_vector": torch.ones(96)}, "is for DoRA"),
        ({f"{Q_PROJ}.base_layer.bias": torch.ones(96)}, r"q_proj\.base_layer\.bias is for replacing or adding biases"),
        ({f"{Q_PROJ}.lora_B.bias": torch.ones(96)}, "biases"),
        ({"model.norm.weight": torch.ones(96)}, r"replaces the weight of model\.norm"),
        ({"lm_head.weight": torch.ones(407, 96)}, "replaces the weight of lm_head.*row 0 differs"),
        ({"lm_head.weight": torch.ones(408, 96)}, r"It is \[408, 96\], and the model's is \[407, 96\]"),
        ({f"{Q_PROJ}.lora_B.weight": None}, "q_proj has no lora_B"),
        ({f"{Q_PROJ}.lora_B.other.weight": torch.ones(96, 4)}, "two of lora_B"),
        ({f"{Q_PROJ}.lora_B.weight": torch.ones(4, 96)}, r"are \[4, 96\] and \[4, 96\]"),
        ({f"{Q_PROJ}.lora_B.weight": torch.ones(90, 4)}, r"is for \[90, 96\], but the model has heads of 16"),
        ({f"{Q_PROJ}.lora_A.weight": torch.ones(4, 64)}, r"is \[4, 64\], but the model implies \[4, 96\]"),
        ({f"{Q_PROJ}.lora_A.weight": torch.ones(0)}, "is empty"),
        ({f"{Q_PROJ}.lora_A.weight": torch.full((4, 96), torch.nan)}, "must be finite"),
        ({f"tower.lora_{side}.weight": torch.ones(4, 4) for side in "AB"}, "LoRA of tower, which is no known"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value[:20],
)
def test_a_tensor_that_cannot_be_applied_is_named(llm, folder, tensors, message):
    change(folder, tensors)
    with pytest.raises((ModelError, UnsupportedError), match=f"^{folder}: .*{message}"):
        llm.load_adapter(folder)


def test_a_saved_copy_of_the_embedding_may_differ_only_by_rounding(ours, folder):
    name = "base_model.model.model.embed_tokens.base_layer.weight"
    with opened(ours("llama3", "Q4_0")) as llm:
        llm.load_adapter(folder)
        table = safetensors.torch.load_file(folder / "adapter_model.safetensors")[name].clone()
        table[300] = table.mean(0)  # as for a token that a fine-tune has added
        change(folder, {name: table})
        with pytest.raises(UnsupportedError, match="row 300 differs"):
            llm.load_adapter(folder)


def test_what_is_no_adapter_is_named(llm, folder):
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    for source, options, error, message in [
        (folder, {}, UnsupportedError, "adapter_model.bin is a pickle"),
        (folder.parent, {}, ModelError, f"without adapter_config.json is not an adapter; try {folder}"),
        (folder / "absent", {}, ModelError, "absent: no such file or folder"),
        (folder, {"config": {}}, ValueError, "config goes with a dict of arrays"),
        ({}, {}, ModelError, "there is no LoRA among the tensors"),
        ({"lm_head.weight": np.ones((2, 2))}, {}, UnsupportedError, "is no part of a plain LoRA"),
        ({0: np.ones(96)}, {}, TypeError, "see control_vector"),
        (torch.nn.Identity(), {}, TypeError, "or a dict of arrays, not Identity"),
    ]:
        with pytest.raises(error, match=message):
            llm.load_adapter(source, **options)


@pytest.mark.hub
@pytest.mark.slow
def test_a_lora_gives_peft_s_logits_on_smollm2(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = adapted(base, deviation=0.02, r=8, lora_alpha=16, target_modules="all-linear")
    model.save_pretrained(tmp_path)
    with LLM(f"{name}:F16", device="cpu", kv_cache_type="f32") as llm:
        tokens = llm.tokenize(TEXT[0])[:64]
        actual, expected = logits(llm, llm.load_adapter(tmp_path), tokens), logits_of(model, tokens)
    print(error := relative_error(actual, expected), change := relative_error(logits_of(base, tokens), expected))
    assert error < 1e-4 and change > 0.1
