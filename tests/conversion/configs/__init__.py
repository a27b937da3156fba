"""The tiny checkpoints' settings. `tests.conversion.cases` collects the tables of each module here."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
import transformers

from tests.checkpoints import SIZES, seeded
from tests.conversion.vocabularies import VOCABULARIES


class Case(NamedTuple):
    class_name: str
    vocabulary: str
    settings: dict
    publish: Callable[[Path, transformers.PreTrainedModel], None] | None = None  # adds what transformers does not save

    def save(self, folder):
        folder.mkdir(parents=True)
        VOCABULARIES[self.vocabulary](folder)
        model = seeded(self.class_name, **json.loads(json.dumps(self.settings)))  # which transformers would change
        model.save_pretrained(folder)
        if self.publish:
            self.publish(folder, model)
        return model


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def add_pooling(folder, **settings):
    """Add a pooling module as sentence-transformers saves it."""
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    listing = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules]
    (folder / "modules.json").write_text(json.dumps(listing))
    (folder / "1_Pooling").mkdir()
    edit_json(folder / "1_Pooling/config.json", include_prompt=True, pooling_mode_max_tokens=False, **settings)


def add_dense(folder, inputs, outputs, activation, *, bias):
    """Add a seeded Dense module before the last module, as sentence-transformers saves it."""
    *modules, last = json.loads((folder / "modules.json").read_text())
    (place := folder / f"{len(modules)}_Dense").mkdir()
    modules += [{"path": place.name, "type": "sentence_transformers.models.Dense"}, last]
    (folder / "modules.json").write_text(json.dumps(modules))
    function = f"{(kind := getattr(torch.nn, activation)).__module__}.{kind.__name__}"
    edit_json(place / "config.json", in_features=inputs, out_features=outputs, bias=bias, activation_function=function)
    torch.manual_seed(len(modules))
    weights = torch.nn.ModuleDict({"linear": torch.nn.Linear(inputs, outputs, bias)}).state_dict()
    safetensors.torch.save_file(weights, place / "model.safetensors")


def pooled(mode):
    return lambda folder, model: add_pooling(folder, **{f"pooling_mode_{mode}": True})


def with_stacked_experts(folder, model):
    model.save_pretrained(folder, save_original_format=False)


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


def wrapped(text, vision, **settings):
    return {"text_config": text, "vision_config": vision, **settings}


STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 16}
PLAIN = SIZES | {"pad_token_id": None}
LLAMA2_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
WIDE_HEADS = PLAIN | {"head_dim": 32}
YARN = {"max_position_embeddings": 128, **rope("yarn", **STRETCHED)}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
