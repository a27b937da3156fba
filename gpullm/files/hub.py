"""Files from the Hugging Face hub, through its own client and cache."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm import tqdm

from gpullm.errors import Error, ModelError
from gpullm.files.reader import SHARD_NAME
from gpullm.progress import Progress

_PREFERRED = ("Q4_K_M", "Q8_0", "Q4_0", "MXFP4", "F16", "BF16")
# Vision projectors, importance matrices and heads for drafting lie beside the models.
_NO_MODEL = re.compile(r"mmproj|(^|/)(imatrix|(mtp|eagle3|dflash|dspark)-)[^/]*$", re.IGNORECASE)
_CHECKPOINT_FILE = re.compile(
    r"model.*\.safetensors(\.index\.json)?|(tokenizer|\w+_config|modules|\w*Pooling/config)\.json"
    r"|chat_template\.(jinja|json)|README\.md"
)


class Repository:
    def __init__(self, name: str, progress: Progress) -> None:
        self.name, self._progress = name, progress
        with self._explained():
            self._files = sorted(huggingface_hub.list_repo_files(name))

    def gguf_files(self, quantization: str | None) -> list[str]:
        """The shards of the GGUF model that was asked for. Empty if there is none, but there are safetensors."""
        models: dict[str, list[str]] = {}
        for file in self._files:
            if file.endswith(".gguf") and not _NO_MODEL.search(file):
                shard = SHARD_NAME.fullmatch(file)
                models.setdefault(shard["stem"] if shard else file.removesuffix(".gguf"), []).append(file)
        for wanted in [quantization] if quantization else _PREFERRED:
            for stem, shards in models.items():
                if re.search(rf"(^|[-._/]){re.escape(wanted)}($|[-./])", stem, re.IGNORECASE):
                    return shards
        if len(models) == 1 and not quantization:
            return next(iter(models.values()))
        if "config.json" in self._files and self.checkpoint_files():
            return []
        found = f"it has {', '.join(models)}" if models else "it has neither GGUF files nor safetensors"
        raise ModelError(f"{self.name} has no {quantization or 'default'} model; {found}")

    def checkpoint_files(self) -> list[str]:
        """What conversion needs besides config.json. Empty if there are no safetensors."""
        files = [file for file in self._files if _CHECKPOINT_FILE.fullmatch(file)]
        return files if any(file.endswith(".safetensors") for file in files) else []

    def download(self, file: str) -> Path:
        progress, failures = self._progress, []

        class Bar(tqdm):
            """The client reports only to a tqdm. This one draws nowhere, and passes the counts on."""

            def __init__(self, *, total: int | None = None, initial: int = 0, **style: Any) -> None:
                super().__init__(total=total, initial=initial, file=io.StringIO(), disable=False)

            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                try:
                    progress(f"Downloading {file}", int(self.n), int(max(self.total or 0, self.n)))
                except Exception as error:
                    failures.append(error)
                    raise

        try:
            with self._explained():
                return Path(huggingface_hub.hf_hub_download(self.name, file, tqdm_class=Bar))
        except ModelError:
            if failures:  # the caller's own exception, by which it abandons the download
                raise failures[0] from None
            raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise ModelError(f"{self.name} is gated: accept its terms on the hub, then run `hf auth login`") from None
        except errors.RepositoryNotFoundError:
            raise ModelError(f"{self.name}: no such file or folder, and no such public model on the hub") from None
        except Error:
            raise
        except Exception as error:  # the client lets through the errors of whichever HTTP library it is built on
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ModelError(
                f"{self.name}: no such file or folder, and the hub did not provide it: {reason}"
            ) from error
