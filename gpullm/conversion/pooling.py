"""How a checkpoint of sentence-transformers makes one vector of a text."""

from pathlib import PurePosixPath

from gguf import PoolingType

from gpullm.errors import ModelError, UnsupportedError
from gpullm.files.checkpoint import ModelFolder, read_json

_FLAG = "pooling_mode_"  # older files have one for each mode
_MODES = {
    **dict.fromkeys(("mean", "mean_tokens"), PoolingType.MEAN),
    **dict.fromkeys(("cls", "cls_token"), PoolingType.CLS),
    "lasttoken": PoolingType.LAST,
}


def declared_pooling(folder: ModelFolder) -> PoolingType | None:
    listing, pooling = folder.path / "modules.json", None
    for module in read_json(listing, list) if listing.exists() else ():
        kind, place = module["type"].rpartition(".")[2], PurePosixPath(module["path"])
        if kind == "Pooling":
            if place.is_absolute() or ".." in place.parts:
                raise ModelError(f"modules.json names {place}, which is outside the model's folder")
            settings = folder.json(f"{place}/config.json")
            flags = [key.removeprefix(_FLAG) for key, value in settings.items() if value and key.startswith(_FLAG)]
            modes = settings.get("pooling_mode") or flags
            mode = modes if isinstance(modes, str) else " and ".join(modes)
            if not (pooling := _MODES.get(mode)):
                raise UnsupportedError(f"cannot convert pooling by {mode!r}; the choices are mean, cls and lasttoken")
        elif kind not in ("Transformer", "Normalize"):  # to normalise is the caller's choice
            raise UnsupportedError(f"cannot convert the {kind} module in modules.json")
    return pooling
