"""A LoRA as PEFT saves it: its settings, and its tensors by module. What gpullm cannot apply is refused here."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex

from gpullm.arguments import checked_floats
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import Metadata
from gpullm.files.checkpoint import Safetensors, read_json
from gpullm.files.hub_choice import PEFT_FILES

CONFIG_FILE, WEIGHTS_FILE = PEFT_FILES
MERGE_HINT = "merge the adapter with PEFT's merge_and_unload(), and load that model"

# The settings that are applied, that the tensors already show, or that matter only to training.
_UNDERSTOOD = {
    *("peft_type", "peft_version", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "target_parameters", "layers_to_transform", "layers_pattern", "bias"),
    *("fan_in_fan_out", "ensure_weight_tying", "base_model_name_or_path", "revision", "task_type", "auto_mapping"),
    *("inference_mode", "lora_dropout", "init_lora_weights", "eva_config", "runtime_config", "qalora_group_size"),
    *("megatron_config", "megatron_core", "merge_weights"),
}
_FEATURES = {
    "use_dora": "DoRA",
    "modules_to_save": "replacing whole modules",
    "trainable_token_indices": "replacing tokens' embeddings",
    "lora_bias": "a bias in a LoRA",
    "layer_replication": "repeating layers",
    "alora_invocation_tokens": "Activated LoRA",
}
# Any other initialization, such as PiSSA's, also changes the base model's weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_TENSOR_FEATURES = {"lora_magnitude_vector": "DoRA", r"\.bias$": "replacing or adding biases"}
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(embedding_)?(?P<side>[AB])(\.(?!bias$)[^.]+)??(\.weight)?")
_PATTERN_SECONDS = 1


class Lora(NamedTuple):
    """One module's factors, as PEFT has them. Its change is a multiple of `up @ down`."""

    down: np.ndarray  # A: `[rank, inputs]`. An embedding's inputs are the tokens.
    up: np.ndarray  # B: `[outputs, rank]`


class PeftAdapter:
    """The checked contents of a PEFT adapter. Without a config, each LoRA's factor is 1.

    Attributes:
        loras: The factors of each module, by its name in the base model.
        whole: The weights that PEFT has saved whole, by their modules' names.
    """

    def __init__(self, arrays: Mapping[str, Any], config: Mapping[str, Any] | None) -> None:
        self._config = None if config is None else _checked_config(config)
        sides, self.whole = defaultdict[str, dict[str, np.ndarray]](dict), dict[str, np.ndarray]()
        # Without a config, a whole weight is more likely one of `modules_to_save`.
        has_copies = config is not None or any(str(name).endswith(".base_layer.weight") for name in arrays)
        for full_name, array in arrays.items():
            if not isinstance(full_name, str):
                raise TypeError(f"an adapter's arrays have names, not {full_name!r:.80}; see control_vector")
            name = full_name.removeprefix("base_model.model.")
            if not (found := _FACTOR.fullmatch(name)):
                self._add_whole(name, array, may_be_copy=has_copies)
            elif found["side"] in sides[found["module"]]:
                raise ModelError(f"there are two of lora_{found['side']} for {found['module']}; give one adapter's")
            else:
                sides[found["module"]][found["side"]] = _values(name, array)
        if not sides:
            raise ModelError("there is no LoRA among the tensors; PEFT's names end as in q_proj.lora_A.weight")
        self.loras = {module: _paired(module, own) for module, own in sides.items()}

    @classmethod
    def read(cls, folder: Path) -> "PeftAdapter":
        """Read a folder that PEFT's `save_pretrained` has written."""
        if not (folder / CONFIG_FILE).exists():
            inner = min([*folder.glob(f"*/{CONFIG_FILE}"), *folder.glob("*.gguf")], default=None)
            hint = f"; try {inner.parent if inner.name == CONFIG_FILE else inner}" if inner else ""
            raise ModelError(f"a folder without {CONFIG_FILE} is not an adapter{hint}")
        config = _checked_config(read_json(folder / CONFIG_FILE))
        if not (folder / WEIGHTS_FILE).exists() and (folder / "adapter_model.bin").exists():
            raise UnsupportedError(
                "adapter_model.bin is a pickle, which gpullm does not open; save the adapter as safetensors, or give "
                "load_adapter what torch.load returns, with config="
            )
        file, arrays = Safetensors([folder / WEIGHTS_FILE]), {}
        for name, shape in file.shapes.items():
            file.require(name, "F32", "F16", "BF16")
            with file.reading(name, 0, math.prod(shape)) as values:
                arrays[name] = values.reshape(shape).copy()
        return cls(arrays, config)

    @property
    def has_stored_orientation(self) -> bool:
        """Whether a LoRA of experts follows the axes of their stack, as before PEFT 0.19, and not their inputs."""
        if self._config is None:
            return False
        return tuple(map(int, re.findall("[0-9]{1,9}", self._config.text("peft_version", "0"))[:2])) < (0, 19)

    def factor(self, module: str, rank: int) -> float:
        """Return what multiplies the `up @ down` of a module or a parameter."""
        if (config := self._config) is None:
            return 1.0
        if any(f".{module}.weight".endswith(f".{target}") for target in config.get("target_parameters", ())):
            module += ".weight"
        if (wanted := _setting(config, "r", "rank_pattern", module)) != rank:
            raise ModelError(f"the LoRA of {module} has a rank of {rank}, but r and rank_pattern give it {wanted:g}")
        divisor = math.sqrt(rank) if config.flag("use_rslora", False) else rank
        return _setting(config, "lora_alpha", "alpha_pattern", module) / divisor

    def _add_whole(self, name: str, array: object, *, may_be_copy: bool) -> None:
        """Keep a weight that may be a copy of the model's, as PEFT saves beside a LoRA of the embedding."""
        features = (feature for pattern, feature in _TENSOR_FEATURES.items() if re.search(pattern, name))
        if (feature := next(features, None)) or not name.endswith(".weight") or not may_be_copy:
            reason = f"is for {feature}, which is not supported" if feature else "is no part of a plain LoRA"
            raise UnsupportedError(f"the tensor {name:.200} {reason}; {MERGE_HINT}")
        self.whole[name.removesuffix(".weight").removesuffix(".base_layer")] = _values(name, array)


def _checked_config(given: Mapping[str, Any]) -> Metadata:
    config = Metadata({key: value for key, value in given.items() if value is not None})
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise UnsupportedError(f"the peft_type is {getattr(kind, 'value', kind)!s:.80}, and only LORA is supported")
    for key in (key for key, value in config.items() if value and key not in _UNDERSTOOD):
        what = f"{_FEATURES[key]} is not supported" if key in _FEATURES else "gpullm does not apply that"
        raise UnsupportedError(f"the adapter sets {key!s:.80} to {config[key]!r:.200}, and {what}; {MERGE_HINT}")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_INITIALIZATIONS:
        raise UnsupportedError(
            f"with an init_lora_weights of {start!r:.80}, PEFT also changes the base model's weights; save the adapter "
            f"with path_initial_model_for_weight_conversion, or {MERGE_HINT}"
        )
    for key, container in (("rank_pattern", dict), ("alpha_pattern", dict), ("target_parameters", Collection)):
        if key in config and not isinstance(config[key], container):
            raise ModelError(f"{key} cannot be {config[key]!r:.80}")
    return config


def _setting(config: Metadata, key: str, patterns_key: str, module: str) -> float:
    """Return a module's value: that of the first pattern that matches the end of its name, or else the usual one."""
    patterns = Metadata(config.get(patterns_key, {}))
    for pattern in patterns:
        try:
            if regex.fullmatch(rf"(.*\.)?({pattern})", module, timeout=_PATTERN_SECONDS):
                return patterns.real(pattern)
        except (regex.error, TimeoutError, RecursionError) as error:
            raise ModelError(f"{patterns_key} has {pattern!r:.80}, which cannot be matched: {error}") from None
    return config.real(key, 8)  # PEFT's default for both


def _values(name: str, array: object) -> np.ndarray:
    try:
        values = checked_floats(f"the tensor {name}", array)
    except ValueError as error:
        raise ModelError(str(error)) from None
    if not values.size:
        raise ModelError(f"the tensor {name} is empty, as when DeepSpeed or FSDP has saved it without gathering it")
    return values


def _paired(module: str, sides: Mapping[str, np.ndarray]) -> Lora:
    if missing := {"A", "B"} - sides.keys():
        raise ModelError(f"{module} has no lora_{missing.pop()}")
    down, up = lora = Lora(sides["A"], sides["B"])
    if (down.ndim, up.ndim) != (2, 2) or len(down) != up.shape[1]:
        shapes = f"{list(down.shape)} and {list(up.shape)}"
        raise ModelError(f"the factors of {module} are {shapes}, and not [rank, inputs] and [outputs, rank]")
    return lora
