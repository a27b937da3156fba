"""A tiny transformers checkpoint with a vision tower for each projector, and pictures to show it.

`CASES[name].save(folder)` writes the weights, the tokenizer, the chat template and the processor's settings as the
family publishes them, and returns the model. `CASES[name].inputs(folder, messages)` gives its arguments for a chat.
"""

import json
import re
import sys
from importlib import import_module
from typing import NamedTuple

import numpy as np
import safetensors.torch
import transformers
from PIL import Image, ImageDraw

from tests.checkpoints import seeded
from tests.conversion.cases import DECODERS
from tests.conversion.configs import edit_json
from tests.conversion.vocabularies import VOCABULARIES


def picture(width, height, seed=0):
    """Draw coloured shapes on noise, so that no two patches are alike and the resampling filter matters."""
    random = np.random.default_rng([width, height, seed])
    image = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
    draw = ImageDraw.Draw(image)
    for shape in (draw.rectangle, draw.ellipse) * 3:
        corner = random.integers(0, (width, height))
        box = [*corner, *(corner + random.integers(0, (width // 2 + 1, height // 2 + 1)))]
        shape(list(map(int, box)), fill=tuple(random.integers(0, 256, 3).tolist()))
    return image


class Family(NamedTuple):
    """What the checkpoints of one family share besides their weights."""

    vocabulary: str  # a key of `VOCABULARIES`
    tokens: list[str]  # the special ones that its vocabulary lacks
    named_tokens: dict[str, str]  # those that the processor asks the tokenizer for
    token_ids: dict[str, str]  # settings of config.json, each with the token whose id it is
    template: str
    processor_class: str
    processor_settings: dict
    image_processor_class: str
    image_settings: dict


class Case(NamedTuple):
    projector: str  # its `clip.projector_type`
    class_name: str
    family: Family
    text: dict
    vision: dict
    settings: dict = {}  # noqa: RUF012

    @property
    def vocabulary(self):
        return self.family.vocabulary

    def save(self, folder):
        folder.mkdir(parents=True)
        family, tokenizer = self.family, _save_tokenizer(self.family, folder)
        text = self.text | {"vocab_size": len(tokenizer)}
        if "vocab_size_per_layer_input" in text:
            text["vocab_size_per_layer_input"] = len(tokenizer)
        ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in family.token_ids.items()}
        settings = {"text_config": text, "vision_config": self.vision} | ids | self.settings
        model = seeded(self.class_name, **json.loads(json.dumps(settings)))  # which transformers would change
        _adjust(model)
        model.save_pretrained(folder)
        _restore_published_layout(folder / "model.safetensors")

        image_settings = self.image_processor().to_dict() | family.image_settings
        image_settings["image_processor_type"] = family.image_processor_class
        edit_json(folder / "preprocessor_config.json", **image_settings)
        edit_json(folder / "processor_config.json", **family.processor_settings, processor_class=family.processor_class)
        return model

    def image_processor(self, **changes):
        """Return transformers' Pillow processor."""
        name, settings = self.family.image_processor_class, json.loads(json.dumps(self.family.image_settings | changes))
        if name == "Gemma4UnifiedImageProcessor":  # It has none. It is Gemma 4's, with 3 x 3 patches joined into one.
            name = "Gemma4ImageProcessor"
            settings |= {"patch_size": 3 * settings["patch_size"], "pooling_kernel_size": 1}
        return getattr(transformers, f"{name}Pil")(**settings)

    def processor(self, folder, **changes):
        """Return transformers' processor without its parts for video and audio, which need torchvision."""
        complete = _processor_class(self.family.processor_class)
        lenient = type(complete.__name__, (complete,), {"check_argument_for_proper_class": lambda *_: None})
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        parts = dict.fromkeys(complete.get_attributes())
        parts |= {"image_processor": self.image_processor(**changes), "tokenizer": tokenizer}
        return lenient(**parts, chat_template=tokenizer.chat_template, **self.family.processor_settings)

    def inputs(self, folder, messages, **changes):
        """Return the model's arguments for a chat whose image parts hold PIL images."""
        processor = self.processor(folder, **changes)
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        images = [part["image"] for part in parts if part["type"] == "image"]
        text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return dict(processor(text=text, images=[images], add_special_tokens=False, return_tensors="pt"))


def _save_tokenizer(family, folder):
    if family.vocabulary == "gemma":  # whose runs of line breaks are single tokens, also around an image
        controls = ",".join(["<mask>", *family.tokens, *family.named_tokens.values()])
        VOCABULARIES["gemma"](folder, control_symbols=controls, user_defined_symbols="\n,\n\n,\n\n\n")
    else:
        VOCABULARIES[family.vocabulary](folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **family.named_tokens)
    tokenizer.add_tokens([*family.tokens, *family.named_tokens.values()], special_tokens=True)
    tokenizer.chat_template = family.template
    tokenizer.save_pretrained(folder)
    return tokenizer


def _adjust(model):
    """Seed the tensors that `seeded` does not know.

    Gemma's attention scores get a deviation of about 2. At 4 to 6, float16 alone moves text's logits by over 3e-3.
    """
    kind = model.config.model_type
    for name, tensor in model.state_dict().items():
        if bound := re.search(r"(input|output)_(min|max)$", name):  # near enough to clip a few values of every row
            tensor.uniform_(1.5, 2.5).mul_(-1 if bound[2] == "min" else 1)
        elif re.search(r"std_scale|patch_ln\d\.weight|norm\d\.weight", name):
            tensor.normal_(1, 0.15)
        elif kind == "gemma3" and re.search(r"language_model.*norm\.weight", name) and "q_norm" not in name:
            tensor.sub_(1)  # which the norm adds
        elif kind.startswith("gemma4") and "q_norm" in name:  # the model has no other attention scale
            tensor.mul_(2 / len(tensor) ** 0.5)
        elif name.endswith("feed_forward.down_proj.weight"):  # Pixtral's, whose three gates would amplify rounding
            tensor.mul_(0.3)
        elif name.endswith("std_bias"):
            tensor.normal_(0, 3)
        elif name.endswith("mm_input_projection_weight"):  # llama.cpp's converter always stores it in F16
            tensor.copy_(tensor.half())


def _restore_published_layout(path):
    """Undo two changes of transformers' that llama.cpp's converter does not read: a shorter name, and a transpose."""
    published = {}
    for name, tensor in safetensors.torch.load_file(path).items():
        name = re.sub(r"^vision_tower\.(?=embeddings|encoder|post_layernorm)", "vision_tower.vision_model.", name)
        published[name] = tensor.mT.contiguous() if re.search(r"mlp\.experts\.\w+_proj$", name) else tensor
    safetensors.torch.save_file(published, path, {"format": "pt"})


def _processor_class(name):
    if name != "PixtralProcessor":
        return getattr(transformers, name)
    # Its module takes one function from the processor for torchvision, which the one for Pillow has too.
    package = "transformers.models.pixtral"
    for_pillow = import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(f"{package}.image_processing_pixtral", for_pillow)
    return import_module(f"{package}.processing_pixtral").PixtralProcessor


def _template(start, opening, closing, image, *, role="message.role", reply):
    """Return a chat template that writes `image` for each image part."""
    return (
        start + "{% for message in messages %}" + opening.replace("ROLE", "{{ " + role + " }}")
        + "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        + "{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
        + closing + "{% endfor %}{% if add_generation_prompt %}" + reply + "{% endif %}"
    )  # fmt: skip


def _gemma_template(start_of_turn, end_of_turn, image):
    role = "message.role | replace('assistant', 'model')"
    opening, reply = f"{start_of_turn}ROLE\n", f"{start_of_turn}model\n"
    return _template("{{ bos_token }}", opening, f"{end_of_turn}\n", image, role=role, reply=reply)


_CENTRED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_IDEFICS3 = Family(
    "gpt-2",
    ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILE_TOKENS],
    {},
    {"image_token_id": "<image>"},
    _template("<|im_start|>", "ROLE: ", "<end_of_utterance>\n", "<image>", reply="assistant:"),
    "Idefics3Processor",
    {"image_seq_len": 4},
    "Idefics3ImageProcessor",
    _CENTRED | {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
)
_QWEN_TOKENS = {
    **{"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"},
    **{"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"},
}
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN3_VL = Family(
    "qwen2",
    list(_QWEN_TOKENS.values()),
    {},
    _QWEN_TOKENS,
    _template("", "<|im_start|>ROLE\n", "<|im_end|>\n", _QWEN_IMAGE, reply="<|im_start|>assistant\n"),
    "Qwen3VLProcessor",
    {},
    "Qwen2VLImageProcessor",
    _CENTRED | {"patch_size": 4, "size": {"shortest_edge": 4 * 8**2, "longest_edge": 24 * 8**2}},  # 4 to 24 tokens
)
_GEMMA3 = Family(
    "gemma",
    ["<start_of_turn>", "<end_of_turn>"],
    {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
    {"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>"}
    | {"image_token_index": "<image_soft_token>"},
    _gemma_template("<start_of_turn>", "<end_of_turn>", "<start_of_image>"),
    "Gemma3Processor",
    {"image_seq_length": 9},
    "Gemma3ImageProcessor",
    _CENTRED | {"size": {"height": 24, "width": 24}, "image_seq_length": 9},
)
_GEMMA4_TOKENS = {
    **{"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"},
    **{"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"},
}
_GEMMA4 = Family(
    "gemma",
    ["<|turn>", "<turn|>", "<|video|>"],
    _GEMMA4_TOKENS,
    {f"{name}_id": token for name, token in _GEMMA4_TOKENS.items() if name != "eoa_token"}
    | {"eoa_token_index": "<audio|>", "video_token_id": "<|video|>"},
    _gemma_template("<|turn>", "<turn|>", "<|image|>"),
    "Gemma4Processor",
    {"image_seq_length": 70},
    "Gemma4ImageProcessor",
    {"patch_size": 4, "pooling_kernel_size": 3, "max_soft_tokens": 70},  # the fewest that the processor takes
)
_GEMMA4_UNIFIED = _GEMMA4._replace(
    processor_class="Gemma4UnifiedProcessor", image_processor_class="Gemma4UnifiedImageProcessor"
)
_MISTRAL3 = Family(
    "tekken",
    ["[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"],
    {},
    {"image_token_index": "[IMG]"},
    _template("{{ bos_token }}", "[INST]ROLE ", "[/INST]", "[IMG]", reply=""),
    "PixtralProcessor",
    {"patch_size": 4, "spatial_merge_size": 2},
    "PixtralImageProcessor",
    {"patch_size": 4, "size": {"longest_edge": 40}},
)


def _text(name, **changes):
    """Return the settings of a text model in `tests.conversion.cases`, whose kernels are then compiled only once."""
    settings = DECODERS[name].settings
    return settings.get("text_config", settings) | changes


_TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_QWEN_TOWER = {
    **{"hidden_size": 64, "intermediate_size": 96, "depth": 2, "num_heads": 2, "patch_size": 4},
    **{"out_hidden_size": 96, "num_position_embeddings": 25},
}
_DEEPSTACK_TOWER = _QWEN_TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 2]}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 840}
_ROPE = {"rope_type": "default", "rope_theta": 500.0}
_M_ROPE = _ROPE | {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
_QWEN3_VL_TEXT = {"num_hidden_layers": 3, "rope_parameters": _M_ROPE}
_NON_CAUSAL = {"use_bidirectional_attention": "vision"}

CASES = {
    "idefics3": Case(
        "idefics3",
        "Idefics3ForConditionalGeneration",
        _IDEFICS3,
        _text("llama3", model_type="llama", architectures=["VLlama3ForCausalLM"], rope_parameters=_ROPE),
        _TOWER | {"image_size": 16},
        {"scale_factor": 2},
    ),
    "qwen35": Case(
        "qwen3vl_merger",
        "Qwen3_5ForConditionalGeneration",
        _QWEN3_VL._replace(vocabulary="qwen35"),
        _text("qwen35"),
        _QWEN_TOWER,
    ),
    "qwen3vl": Case(
        "qwen3vl_merger",
        "Qwen3VLForConditionalGeneration",
        _QWEN3_VL,
        _text("qwen3", **_QWEN3_VL_TEXT),
        _DEEPSTACK_TOWER,
        {"tie_word_embeddings": True},
    ),
    "qwen3vlmoe": Case(
        "qwen3vl_merger",
        "Qwen3VLMoeForConditionalGeneration",
        _QWEN3_VL,
        _text("qwen3moe", **_QWEN3_VL_TEXT),
        _DEEPSTACK_TOWER,
    ),
    "gemma3": Case(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        _GEMMA3,
        _text("gemma3"),
        _TOWER | {"image_size": 24, "vision_use_head": False},
        {"mm_tokens_per_image": 9},
    ),
    "gemma4-small": Case(  # as E2B and E4B
        "gemma4v",
        "Gemma4ForConditionalGeneration",
        _GEMMA4,
        _text("gemma4-small"),
        _GEMMA4_TOWER | {"use_clipped_linears": True},
    ),
    "gemma4-large": Case(  # as 26B-A4B and 31B
        "gemma4v",
        "Gemma4ForConditionalGeneration",
        _GEMMA4,
        _text("gemma4-unified", **_NON_CAUSAL),
        _GEMMA4_TOWER | {"standardize": True},
    ),
    "gemma4-unified": Case(
        "gemma4uv",
        "Gemma4UnifiedForConditionalGeneration",
        _GEMMA4_UNIFIED,
        _text("gemma4-unified", **_NON_CAUSAL),
        {"patch_size": 4, "mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 280},
        {"audio_config": {"audio_embed_dim": 32}},  # without which llama.cpp's converter fails
    ),
    "mistral3": Case(
        "pixtral",
        "Mistral3ForConditionalGeneration",
        _MISTRAL3,
        _text("mistral-small"),
        _TOWER | {"image_size": 40, "hidden_act": "silu", "num_hidden_layers": 3},
        {"tie_word_embeddings": False},
    ),
}
