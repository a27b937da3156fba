"""The converters of vision towers, one file for each kind of encoder."""

from gpullm.conversion.families import family_of
from gpullm.conversion.tower import Tower
from gpullm.conversion.towers.gemma4 import Gemma4, Gemma4Unified
from gpullm.conversion.towers.pixtral import Pixtral
from gpullm.conversion.towers.qwen3vl import Qwen3Vl
from gpullm.conversion.towers.siglip import Gemma3, Idefics3
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files.checkpoint import ModelFolder

_TOWERS = {
    kind: tower for tower in (Gemma3, Gemma4, Gemma4Unified, Idefics3, Pixtral, Qwen3Vl) for kind in tower.model_types
}


def tower_of(folder: ModelFolder) -> Tower:
    """Return the converter for a checkpoint's vision tower, or raise an error that says why there is none."""
    if not folder.has_vision_tower:
        raise ModelError("its config.json describes no vision tower")
    if (kind := folder.config.get("model_type")) not in _TOWERS:
        raise UnsupportedError(f"cannot convert the vision tower of a {kind}; the choices are {', '.join(_TOWERS)}")
    return _TOWERS[kind](family_of(folder))
