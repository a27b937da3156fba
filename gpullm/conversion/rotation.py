"""The conversion of a Hadamard-rotated checkpoint's manifest to the keys that `gpullm.models.rotation` reads."""

from collections.abc import Mapping
from typing import Any

from gpullm.conversion.lazy_tensor import LazyTensor
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files.checkpoint import ModelFolder

_FILE = "hadamard_packing.json"
_KNOWN: dict[str, list[object]] = {
    "kind": ["hadamard-weight-fold"],
    "schema_version": [1, 2, 3],
    "status": ["requires-matching-runtime"],
    "name": ["normalized-signed-sylvester-walsh-hadamard"],
    "sign_mode": ["identity", "explicit"],
}
_EMBEDDING = "token_embd.weight"


class RotationManifest:
    """A checkpoint's list of rotated tensors, with their transform. Most checkpoints have none."""

    def __init__(self, folder: ModelFolder) -> None:
        self._given = given = folder.json(_FILE, required=False)
        records = given["tensors"] if given else []
        for key, known in _KNOWN.items() if given else ():
            if (found := (given | given["transform"]).get(key)) not in known:
                raise UnsupportedError(f"cannot convert a {_FILE} whose {key} is {found!r}")
        self._names = {_standing_alone(record["name"]) for record in records}
        self._unseen = set(self._names)
        for record in records:
            role = "inverse-after-lookup" if "embed_tokens" in record["name"] else "fold-before-matmul"
            if (record["axis"], record.get("role", "fold-before-matmul")) != (-1, role):
                raise UnsupportedError(f"cannot convert the axis or the role that {_FILE} gives {record['name']}")

    def __bool__(self) -> bool:
        return bool(self._names)

    def rotates(self, stored: str) -> bool:
        """Return whether it lists a tensor of the checkpoint."""
        self._unseen.discard(name := _standing_alone(stored))
        return name in self._names

    def keys(self, tensors: Mapping[str, LazyTensor], *, cycles_value_heads: bool) -> dict[str, Any]:
        """Return the keys under `prism.hadamard.` for the converted tensors.

        If the architecture `cycles_value_heads` in GGUF, the rotated columns of `ssm_out` could not follow that order.
        """
        if self._unseen:
            raise ModelError(f"{_FILE} lists {min(self._unseen)}, which is no tensor of the language model")
        if not (names := [name for name, tensor in tensors.items() if tensor.is_rotated]):
            return {}
        transform, is_tied = self._given["transform"], _EMBEDDING in names and "output.weight" not in tensors
        signs = self._given["signs"] if transform["sign_mode"] == "explicit" else {}
        widths = sorted(signs, key=int)
        return {
            "version": 2 if is_tied else 1,
            "tied_output": is_tied or None,
            "block_size": int(transform["block_size"]),
            "transform": "normalized-sylvester-walsh-hadamard",
            "axis": "input-last-dimension",
            "sign_mode": transform["sign_mode"],
            "sign_widths": list(map(int, widths)) or None,
            "sign_values": [int(sign) for width in widths for sign in signs[width]] or None,
            "weight_names": [name for name in names if name != _EMBEDDING],
            "inverse_weight_names": [_EMBEDDING] if _EMBEDDING in names else None,
            "gdn_v_grouped": (cycles_value_heads and any(".ssm_out." in name for name in names)) or None,
        }


def _standing_alone(name: str) -> str:
    return name.replace("language_model.", "")
